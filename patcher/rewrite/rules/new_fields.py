"""The fields that the patch adds to SchedulerConfig, and so to `vllm serve`'s flags."""

from dataclasses import dataclass

from patcher.policy.knobs import BESIDES, KNOBS, Knob


@dataclass(frozen=True)
class NewField:
    name: str
    type: str
    default: str
    # What `--help` prints.
    help: str
    has_flag: bool = True


# What a knob's meaning leaves out, for a reader who has only `vllm serve --help`.
_MORE_HELP = {
    "max_num_partial_prefills": "Above 1, decodes are served first and these slots share the rest "
    "of the token budget evenly. 1 is vLLM's own scheduling.",
    "max_long_partial_prefills": "Set it below --max-num-partial-prefills to let short prompts "
    "pass long ones.",
    "prefill_policy": "`slots` follows --max-num-partial-prefills. `adaptive` lets short prompts "
    "pass long ones and sizes each step itself, with nothing else to set.",
}
_NEEDS_ADAPTIVE = "Needs --prefill-policy adaptive."


def _field(knob: Knob) -> NewField:
    assert knob.type
    default = f"Field(default={knob.off}, ge=1)" if knob.type == "int" else repr(knob.off)
    more = _MORE_HELP.get(knob.name, _NEEDS_ADAPTIVE if knob.policy == "adaptive" else "")
    return NewField(knob.argument, knob.type, default, f"{knob.meaning}. {more}".rstrip())


# Releases before 0.27.0 have these two, and refuse any value but the default.
SLOT_FIELDS = tuple(_field(knob) for knob in KNOBS if knob.policy == "slots")
POLICY_FIELDS = (
    *(_field(knob) for knob in KNOBS + BESIDES if knob.type and knob.policy != "slots"),
    NewField(
        "prefill_profile_knobs",
        "str",
        '""',
        "Set by `vllm-prefill serve`: the knobs that came from a profile, and so yield to the "
        "model.",
    ),
    NewField(
        "long_prompt_tokens",
        "int",
        "0",
        "Holds long_prefill_token_threshold under a policy, so that vLLM's own readers see 0.",
        has_flag=False,
    ),
)

NEW_FIELDS = SLOT_FIELDS + POLICY_FIELDS
