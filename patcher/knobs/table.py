"""The one table of knobs. Their defaults live in the profiles."""

from dataclasses import dataclass

from patcher.errors import UserError
from patcher.policy.values import (
    Parser,
    Value,
    clean,
    count,
    on_or_off,
    one_of,
    positive_number,
    size_or_zero,
)


@dataclass(frozen=True)
class Knob:
    name: str
    meaning: str
    parser: Parser
    patch_only: bool = False
    """Stock vLLM refuses the flag, or does not have it."""
    vllm_name: str | None = None
    """Only where vLLM's name for it differs from ours."""

    @property
    def variable(self) -> str:
        return self.name.upper()

    @property
    def argument(self) -> str:
        """The name in vLLM's `EngineArgs`."""
        return self.vllm_name or self.name

    @property
    def flag(self) -> str:
        return "--" + self.argument.replace("_", "-")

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


BUDGET = Knob(
    "max_num_batched_tokens",
    "Tokens computed in one step: the budget",
    count(1, "4096 or 4K"),
)
SEQUENCES = Knob(
    "max_num_seqs",
    "Requests running at once",
    count(1, "48"),
)
CAPTURE_SIZE = Knob(
    "max_cudagraph_capture_size",
    "Largest batch, in tokens, that gets a CUDA graph",
    count(1, "96"),
)
SLOTS = Knob(
    "max_num_partial_prefills",
    "P: requests that may be part-way through their prompt at once",
    count(1, "2"),
    patch_only=True,
)
LONG_SLOTS = Knob(
    "max_long_partial_prefills",
    "L: how many of those may be long",
    count(1, "1"),
    patch_only=True,
)
LONG_THRESHOLD = Knob(
    "long_prefill_token_threshold",
    "T: a prompt with more uncached tokens is long; 0 means 4% of the model length",
    count(0, "24576 or 24K"),
)
POLICY = Knob(
    "prefill_policy",
    "How prompts share the budget: slots or adaptive",
    one_of("slots", "adaptive"),
    patch_only=True,
)
TARGET_ITL = Knob(
    "target_itl_ms",
    "Time between tokens that the adaptive policy aims for, in milliseconds",
    positive_number("50"),
    patch_only=True,
)
KV_OFFLOAD = Knob(
    "kv_offload_gib",
    "Host memory that keeps KV blocks evicted from the GPU, in GiB; 0 means none",
    size_or_zero("64"),
    vllm_name="kv_offloading_size",
)
MAX_COLD_WAIT = Knob(
    "max_cold_wait_s",
    "Seconds that an uncached prompt may be held back, so that sessions stay cached",
    positive_number("360"),
    patch_only=True,
)
TARGET_TTFT = Knob(
    "target_ttft_ms",
    "Time to first token that the adaptive policy aims for, in milliseconds",
    positive_number("2000"),
    patch_only=True,
)
SHED_LATE = Knob(
    "shed_late",
    "1 refuses a request at once if it cannot meet its time to first token",
    on_or_off,
    patch_only=True,
)
MIN_TARGET_TTFT = Knob(
    "min_target_ttft_ms",
    "Lowest time to first token that a request may ask for; unset, the server's target",
    positive_number("200"),
    patch_only=True,
)
MIN_TARGET_ITL = Knob(
    "min_target_itl_ms",
    "Lowest time between tokens that a request may ask for; unset, the server's target",
    positive_number("20"),
    patch_only=True,
)

KNOBS = (
    BUDGET,
    SEQUENCES,
    CAPTURE_SIZE,
    SLOTS,
    LONG_SLOTS,
    LONG_THRESHOLD,
    POLICY,
    TARGET_ITL,
    KV_OFFLOAD,
    MAX_COLD_WAIT,
    TARGET_TTFT,
    SHED_LATE,
    MIN_TARGET_TTFT,
    MIN_TARGET_ITL,
)
NEED_ADAPTIVE = (MAX_COLD_WAIT, TARGET_TTFT, SHED_LATE, MIN_TARGET_TTFT, MIN_TARGET_ITL)
