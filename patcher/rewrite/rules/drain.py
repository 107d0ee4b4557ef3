"""Makes a stopping server answer 503, and finish its open requests before its engine stops.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/entrypoints/launcher.py
"""

from patcher.rewrite.edits import IMPORT_FRONT_END, Action, Contains, Edit, Rule, add_import, wrap
from patcher.rewrite.rules.request_targets import APP_FILE, ENGINE_CLIENT_FILE, REGISTER

FEATURE = "drain"
SHUTDOWN = "AsyncLLM.shutdown"

WAIT = Rule(
    name="drain-wait",
    feature=FEATURE,
    file=ENGINE_CLIENT_FILE,
    edits=(
        add_import("from vllm._prefill.guard.api import drain as prefill_drain"),
        wrap(SHUTDOWN, "prefill_drain.before_shutdown"),
    ),
    needs=(Contains(SHUTDOWN, "engine_core.shutdown(timeout=timeout)"),),
)

ANSWER = Rule(
    name="drain-answer",
    feature=FEATURE,
    file=APP_FILE,
    edits=(
        IMPORT_FRONT_END,
        Edit(Action.APPEND, REGISTER, code="prefill_front_end.install_drain(app)"),
    ),
    needs=(Contains(REGISTER, "app"),),
)
