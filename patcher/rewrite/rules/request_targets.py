"""Reads a request's tenant, tier and targets on every route, and keeps the tenant out of the log.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/entrypoints/serve/__init__.py
"""

from patcher.rewrite.edits import IMPORT_FRONT_END, Action, Contains, Edit, Rule, add_import, wrap

FEATURE = "request-targets"
# Every HTTP server calls this, whichever tasks its model has.
APP_FILE, REGISTER = "entrypoints/serve/__init__.py", "register_vllm_serve_api_routers"
# Every route gives the engine its requests through this.
ENGINE_CLIENT_FILE, ADD_REQUEST = "v1/engine/async_llm.py", "AsyncLLM.add_request"
DESCRIBE = "SamplingParams.__repr__"

HIDE = Rule(
    name="targets-hide",
    feature=FEATURE,
    file="sampling_params.py",
    edits=(
        add_import("from vllm._prefill.guard import privacy as prefill_privacy"),
        wrap(DESCRIBE, "prefill_privacy.hide_tenant"),
    ),
    needs=(Contains(DESCRIBE, "self.extra_args"),),
)

STAMP = Rule(
    name="targets-stamp",
    feature=FEATURE,
    file=ENGINE_CLIENT_FILE,
    edits=(
        IMPORT_FRONT_END,
        Edit(
            Action.INSERT_BEFORE,
            ADD_REQUEST,
            "is_pooling = isinstance(params, PoolingParams)",
            "prefill_front_end.stamp(self.vllm_config, prompt, params)",
        ),
    ),
    needs=(Contains(ADD_REQUEST, "self.vllm_config"), Contains(ADD_REQUEST, "prompt")),
)

READ = Rule(
    name="targets-read",
    feature=FEATURE,
    file=APP_FILE,
    edits=(
        IMPORT_FRONT_END,
        Edit(Action.APPEND, REGISTER, code="prefill_front_end.install_reader(app)"),
    ),
    needs=(Contains(REGISTER, "app"),),
)
