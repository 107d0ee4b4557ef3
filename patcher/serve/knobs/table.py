"""The policy's table of knobs, with what the commands need of each. Profiles hold the defaults."""

from patcher.errors import UserError
from patcher.policy import knobs
from patcher.policy.values import Value, clean, on_or_off


class Knob(knobs.Knob):
    @property
    def variable(self) -> str:
        return self.name.upper()

    @property
    def patch_only(self) -> bool:
        """Stock vLLM refuses the flag, or does not have it."""
        return self.type is not None

    @property
    def is_switch(self) -> bool:
        """Its flag takes no value, and has a `--no-` form."""
        return self.parser is on_or_off

    def words(self, value: object) -> list[str]:
        """The arguments that give vLLM this value."""
        if self.is_switch:
            return [self.flag if value else negated(self.flag)]
        return [self.flag, str(value)]

    def parse(self, text: str, label: str) -> Value:
        """Read a value. `label` tells the user where the text came from if it is bad."""
        try:
            return self.parser(clean(text))
        except ValueError as expected:
            raise UserError(f"{label} is {text!r}; set it to {expected}") from None


def negated(flag: str) -> str:
    return "--no-" + flag.removeprefix("--")


BY_NAME = {knob.name: Knob(**vars(knob)) for knob in knobs.KNOBS + knobs.BESIDES}
KNOBS = tuple(BY_NAME[knob.name] for knob in knobs.KNOBS)

BUDGET = BY_NAME["max_num_batched_tokens"]
SEQUENCES = BY_NAME["max_num_seqs"]
CAPTURE_SIZE = BY_NAME["max_cudagraph_capture_size"]
SLOTS = BY_NAME["max_num_partial_prefills"]
LONG_SLOTS = BY_NAME["max_long_partial_prefills"]
LONG_THRESHOLD = BY_NAME["long_prefill_token_threshold"]
POLICY = BY_NAME["prefill_policy"]
TARGET_ITL = BY_NAME["target_itl_ms"]
KV_OFFLOAD = BY_NAME["kv_offload_gib"]
MAX_COLD_WAIT = BY_NAME["max_cold_wait_s"]
TARGET_TTFT = BY_NAME["target_ttft_ms"]
TENANT_HEADER = BY_NAME["tenant_header"]
TENANT_WEIGHTS = BY_NAME["tenant_weights"]
TRIAL = BY_NAME["trial_minutes"]
SHED_LATE = BY_NAME["shed_late"]

# Unlike the other two of its knobs, these do not turn the policy on.
NEED_ADAPTIVE = tuple(k for k in KNOBS if k.policy == "adaptive" and k not in (POLICY, TARGET_ITL))
