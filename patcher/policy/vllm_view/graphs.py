"""The step sizes for which vLLM has captured a CUDA graph."""

from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

# Tokens. vLLM captures no larger graph unless it is told to.
USUAL_LARGEST_GRAPH = 512


class Graphs(NamedTuple):
    # In tokens, rising, for steps with a prefill. Empty on a CPU and under --enforce-eager.
    sizes: tuple[int, ...] = ()
    # From 0.36.0, steps of decodes alone may have larger graphs than the others.
    largest_for_decodes: int = 0

    @staticmethod
    def of(vllm_config: Any) -> "Graphs":
        config = vllm_config.compilation_config
        if not (config.cudagraph_mode and (captured := config.cudagraph_capture_sizes)):
            return Graphs()
        sizes = getattr(config, "prefill_cudagraph_capture_token_sizes", None) or captured
        covers_prefills = config.cudagraph_mode.mixed_mode().name != "NONE"
        return Graphs(tuple(sorted(sizes)) if covers_prefills else (), max(captured))

    @property
    def largest(self) -> int:
        return self.sizes[-1] if self.sizes else 0

    def cover(self, tokens: int, has_prefill: bool) -> bool:
        return tokens <= (self.largest if has_prefill else self.largest_for_decodes)

    def round_up(self, tokens: int) -> int:
        """The size to which vLLM pads a step."""
        at = bisect_left(self.sizes, tokens)
        return self.sizes[at] if at < len(self.sizes) else tokens

    def round_down(self, tokens: float) -> float:
        """The largest step within that size that needs no padding."""
        at = bisect_right(self.sizes, tokens)
        return self.sizes[at - 1] if at and tokens < self.largest else tokens
