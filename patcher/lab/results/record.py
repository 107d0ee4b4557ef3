"""What happened to one request."""

from array import array
from dataclasses import dataclass, field

from patcher.lab.workload import Request

DEFAULT_TIER, FLEX_TIER = "default", "flex"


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
    session: str | int | None = None
    session_turns: int | None = None  # In the trace. Given where a run may end before they do.
    service_tier: str | None = None  # Its class.
    target_ttft_ms: float | None = None  # Its own, which replace the run's.
    target_itl_ms: float | None = None
    tenant: str | None = None
    refused: bool = False  # For overload.
    cut_off_s: float | None = None  # When a time-limited run ended without its last token.
    pauses: int | None = None  # Between its outputs, if `gaps_s` does not hold them.

    @classmethod
    def of(cls, request: Request, session_turns: int | None = None) -> "RequestResult":
        """The record of a request that has just been sent."""
        names = ("session", "service_tier", "target_ttft_ms", "target_itl_ms", "tenant")
        labels = {name: getattr(request, name) for name in names}
        labels["session_turns"] = session_turns if request.session else None
        return cls(request.id, request.arrival_s, request.prompt_tokens, **labels)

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
        if self.error is not None or self.refused:
            return True
        return self.cut_off_s is None and not self.answered

    @property
    def answered(self) -> bool:
        """It has a token at least, and no error."""
        return self.error is None and self.first_token_s is not None and self.finish_s is not None

    @property
    def completed(self) -> bool:
        return self.answered and self.cut_off_s is None

    @property
    def ttft_ms(self) -> float | None:
        """For a request still waiting when the run ended, its wait so far."""
        until_s = self.cut_off_s if self.first_token_s is None else self.first_token_s
        return None if self.failed or until_s is None else _milliseconds(until_s - self.arrival_s)

    @property
    def tpot_ms(self) -> float | None:
        """The mean time for each token after the first, so None for a single token."""
        if self.failed or self.first_token_s is None or self.finish_s is None:
            return None
        if self.output_tokens < 2:
            return None
        gaps = self.output_tokens - 1
        mean_s = (self.finish_s - self.first_token_s) / gaps
        if self.cut_off_s is not None:  # A stall at the end counts.
            mean_s = max(mean_s, (self.cut_off_s - self.first_token_s) / (gaps + 1))
        return _milliseconds(mean_s)

    @property
    def mean_itl_ms(self) -> float | None:
        """The mean pause between outputs. It exceeds the TPOT if steps yield several tokens."""
        tpot_ms, pauses = self.tpot_ms, self.pauses or len(self.gaps_s)
        return tpot_ms * ((self.output_tokens - 1) / pauses) if tpot_ms and pauses else tpot_ms


def _milliseconds(seconds: float) -> float:
    # Rounded, so that float error cannot push a time that is at its limit over it.
    return round(seconds * 1000, 6)
