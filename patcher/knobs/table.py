"""The one table of knobs. Their defaults live in the profiles."""

from dataclasses import dataclass

from patcher.errors import UserError
from patcher.knobs.values import Parser, Value, clean, count, one_of, positive_number


@dataclass(frozen=True)
class Knob:
    name: str
    meaning: str
    parser: Parser
    patch_only: bool = False
    """Stock vLLM refuses the flag, or does not have it."""

    @property
    def variable(self) -> str:
        return self.name.upper()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def parse(self, text: str, label: str) -> Value:
        """Read a value. `label` tells the user where the text came from if it is bad."""
        try:
            return self.parser(clean(text))
        except ValueError as expected:
            raise UserError(f"{label} is {text!r}; set it to {expected}") from None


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

KNOBS = (BUDGET, SEQUENCES, CAPTURE_SIZE, SLOTS, LONG_SLOTS, LONG_THRESHOLD, POLICY, TARGET_ITL)
