"""Gives SchedulerConfig the policy's fields. Their docstrings are what `--help` prints.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/config/scheduler.py
"""

from patcher.rewrite.edits import (
    CORE,
    IMPORT_SETTINGS,
    SCHEDULER_CONFIG,
    Action,
    Contains,
    Edit,
    Rule,
    add_import,
)
from patcher.rewrite.rules.new_fields import NEW_FIELDS, SLOT_FIELDS

CLASS = "SchedulerConfig"
POST_INIT = "SchedulerConfig.__post_init__"

THRESHOLD_HELP = (
    '"""With --max-num-partial-prefills above 1, a prompt is long if more than this many tokens '
    "are left after its prefix-cache hit; 0 means 4 percent of the model length, and chunks "
    "are not capped. Otherwise it is vLLM's own cap on the prompt tokens that one request takes "
    'in a step; 0 means no cap. Ignored when chunked prefill is off."""'
)
FIELDS = "\n".join(f'{f.name}: {f.type} = {f.default}\n"""{f.help}"""' for f in NEW_FIELDS)

RULE = Rule(
    name="config-fields",
    feature=CORE,
    file=SCHEDULER_CONFIG,
    edits=(
        add_import("from typing import Literal\nfrom pydantic import Field"),
        IMPORT_SETTINGS,
        *(
            Edit(Action.REMOVE, CLASS, f"{field.name}: ... = ...", where_present=True)
            for field in SLOT_FIELDS
        ),
        Edit(Action.APPEND, CLASS, code=FIELDS),
        Edit(
            Action.REPLACE_DOCSTRING,
            CLASS,
            "long_prefill_token_threshold: ... = ...",
            THRESHOLD_HELP,
        ),
        # This block would turn T = 0 into a cap on every chunk.
        Edit(
            Action.REMOVE,
            POST_INIT,
            "if self.max_num_partial_prefills > 1: ...",
            when=Contains(POST_INIT, "self.max_num_partial_prefills"),
        ),
        Edit(
            Action.INSERT_BEFORE,
            POST_INIT,
            "self.verify_max_model_len(...)",
            "prefill_settings.settle(self, max_model_len)",
        ),
    ),
    needs=(Contains(POST_INIT, "max_model_len"),),
)
