"""The fields that the patch adds to SchedulerConfig, and so to `vllm serve`'s flags."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NewField:
    name: str
    type: str
    default: str
    # What `--help` prints.
    help: str
    has_flag: bool = True


# Releases before 0.27.0 have these two, and refuse any value but the default.
SLOT_FIELDS = (
    NewField(
        "max_num_partial_prefills",
        "int",
        "Field(default=1, ge=1)",
        "The most requests left part-way through their prompt at once. Above 1, decodes are "
        "served first and these slots share the rest of the token budget evenly. 1 is vLLM's own "
        "scheduling.",
    ),
    NewField(
        "max_long_partial_prefills",
        "int",
        "Field(default=1, ge=1)",
        "How many of the --max-num-partial-prefills slots long prompts may hold. Set it lower "
        "to let short prompts pass long ones.",
    ),
)


def _optional(name: str, kind: str, help: str) -> NewField:
    return NewField(name, f"{kind} | None", "None", help)


POLICY_FIELDS = (
    NewField(
        "prefill_policy",
        'Literal["slots", "adaptive"]',
        '"slots"',
        "How prompts share a step. `slots` follows --max-num-partial-prefills. `adaptive` serves "
        "the prompt with the least work left first, and sizes each step to --target-itl-ms.",
    ),
    _optional(
        "target_itl_ms",
        "float",
        "The time between a request's tokens that --prefill-policy adaptive keeps to, in ms.",
    ),
    _optional(
        "target_ttft_ms",
        "float",
        "The time to a request's first token that --prefill-policy adaptive aims for, in ms.",
    ),
    _optional(
        "min_target_itl_ms",
        "float",
        "The lowest time between tokens that a request may ask for, in ms. A lower one is raised "
        "to it. The default is --target-itl-ms.",
    ),
    _optional(
        "min_target_ttft_ms",
        "float",
        "The lowest time to first token that a request may ask for, in ms. A lower one is raised "
        "to it. The default is --target-ttft-ms.",
    ),
    NewField(
        "shed_late",
        "bool",
        "False",
        "Refuse at once a request that cannot meet its target for the time to first token.",
    ),
    _optional(
        "max_cold_wait_s",
        "float",
        "How long a prompt that misses the prefix cache may be held back, in seconds, so that "
        "cached sessions keep their place. By default none is held back.",
    ),
    _optional(
        "record_trace",
        "str",
        "A folder in which to record the shape of the traffic, without its text.",
    ),
    _optional(
        "prefill_live_profile",
        "str",
        "A profile that is read again whenever it changes, and applied between steps.",
    ),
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
