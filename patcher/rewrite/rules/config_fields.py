"""Gives SchedulerConfig the policy's fields. Their docstrings are what `--help` prints.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/config/scheduler.py
"""

from patcher.rewrite.edits import SCHEDULER_CONFIG, Action, Contains, Edit, Rule, add_import

CLASS = "SchedulerConfig"
POST_INIT = "SchedulerConfig.__post_init__"
HAS_V0_FIELDS = Contains(CLASS, "max_num_partial_prefills: int = ...")
LISTS_IGNORED_FIELDS = Contains(CLASS, "ignored_factors = {...}")
NEXT_FIELD = "enable_chunked_prefill: bool = ..."

SLOTS_HELP = (
    '"""The most requests left part-way through their prompt at once. Above 1, decodes are '
    "served first and these slots share the rest of the token budget evenly. 1 is vLLM's own "
    'scheduling."""'
)
LONG_SLOTS_HELP = (
    '"""How many of the --max-num-partial-prefills slots long prompts may hold. Set it lower '
    'to let short prompts pass long ones."""'
)
THRESHOLD_HELP = (
    '"""With --max-num-partial-prefills above 1, a prompt is long if more than this many tokens '
    "are left after its prefix-cache hit; 0 means 4 percent of the model length, and chunks "
    "are not capped. Otherwise it is vLLM's own cap on the prompt tokens that one request takes "
    'in a step; 0 means no cap. Ignored when chunked prefill is off."""'
)

V0_FIELDS = f"""
max_num_partial_prefills: int = Field(default=1, ge=1)
{SLOTS_HELP}

max_long_partial_prefills: int = Field(default=1, ge=1)
{LONG_SLOTS_HELP}
"""

POLICY_FIELDS = '''
prefill_policy: Literal["slots", "adaptive"] = "slots"
"""How prompts share a step. "slots" follows --max-num-partial-prefills. "adaptive" serves
the prompt with the least work left first, and sizes each step to --target-itl-ms."""

target_itl_ms: float | None = None
"""The time between a request's tokens that --prefill-policy adaptive keeps to, in ms."""

prefill_profile_knobs: str = ""
"""Set by `vllm-prefill serve`: the knobs that came from a profile, and so yield to the model."""

long_prompt_tokens: int = 0
"""Holds long_prefill_token_threshold under a policy, so that vLLM's own readers see 0."""
'''

NEW_FIELD_NAMES = """{
    "max_num_partial_prefills",
    "max_long_partial_prefills",
    "prefill_policy",
    "target_itl_ms",
    "prefill_profile_knobs",
    "long_prompt_tokens",
}"""


def _help(field: str, text: str, when: Contains | None = None) -> Edit:
    return Edit(Action.REPLACE_DOCSTRING, CLASS, f"{field}: int = ...", text, when=when)


RULE = Rule(
    name="config-fields",
    file=SCHEDULER_CONFIG,
    edits=(
        add_import("from vllm._prefill import settings as prefill_settings"),
        _help("max_num_partial_prefills", SLOTS_HELP, when=HAS_V0_FIELDS),
        _help("max_long_partial_prefills", LONG_SLOTS_HELP, when=HAS_V0_FIELDS),
        _help("long_prefill_token_threshold", THRESHOLD_HELP),
        Edit(Action.INSERT_BEFORE, CLASS, NEXT_FIELD, V0_FIELDS, unless=HAS_V0_FIELDS),
        Edit(Action.INSERT_BEFORE, CLASS, NEXT_FIELD, POLICY_FIELDS),
        # This block would turn T = 0 into a cap on every chunk.
        Edit(
            Action.REMOVE,
            POST_INIT,
            "if self.max_num_partial_prefills > 1: ...",
            when=HAS_V0_FIELDS,
        ),
        Edit(
            Action.INSERT_BEFORE,
            POST_INIT,
            "self.verify_max_model_len(max_model_len)",
            "prefill_settings.settle(self, max_model_len)",
        ),
        # Changing a knob must not invalidate the compile cache.
        Edit(
            Action.ADD_ELEMENTS,
            "SchedulerConfig.compile_factors",
            "ignored_factors = {...}",
            NEW_FIELD_NAMES,
            when=LISTS_IGNORED_FIELDS,
        ),
    ),
    needs=(Contains(CLASS, "Field(...)"),),
)
