"""What happened to one request."""

from array import array
from dataclasses import dataclass, field


@dataclass(slots=True)
class RequestResult:
    """Times are seconds from the start of the run. None means not known, or not reached."""

    id: str
    arrival_s: float
    prompt_tokens: int
    scheduled_s: float | None = None
    first_token_s: float | None = None
    finish_s: float | None = None
    gaps_s: "array[float]" = field(default_factory=lambda: array("f"))
    cached_tokens: int | None = None
    output_tokens: int = 0
    preemptions: int | None = None
    error: str | None = None
    alone_s: float | None = None  # Its TTFT on an idle server.

    def add_tokens(self, now_s: float, count: int = 1) -> None:
        """Record output as it comes. Tokens that come together make one gap, as in vLLM."""
        if self.finish_s is None:
            self.first_token_s = now_s
        else:
            self.gaps_s.append(now_s - self.finish_s)
        self.finish_s = now_s
        self.output_tokens += count

    @property
    def failed(self) -> bool:
        return self.error is not None or self.first_token_s is None or self.finish_s is None

    @property
    def ttft_ms(self) -> float | None:
        if self.failed or self.first_token_s is None:
            return None
        return _milliseconds(self.first_token_s - self.arrival_s)

    @property
    def tpot_ms(self) -> float | None:
        """The mean time for each token after the first, so None for a single token."""
        if self.failed or self.first_token_s is None or self.finish_s is None:
            return None
        if self.output_tokens < 2:
            return None
        return _milliseconds((self.finish_s - self.first_token_s) / (self.output_tokens - 1))


def _milliseconds(seconds: float) -> float:
    # Rounded, so that float error cannot push a time that is at its limit over it.
    return round(seconds * 1000, 6)
