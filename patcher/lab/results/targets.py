"""Latency targets, and how well a request meets them."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache

from patcher.errors import UserError
from patcher.lab.results.record import FLEX_TIER, RequestResult


@dataclass(frozen=True)
class Targets:
    """A request's TTFT limit is `ttft_ms` plus `alone_multiple` times its time alone."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    alone_multiple: float = 0.0
    ttft_ideal_ms: float = 0.0  # At or under the ideals, the score is full.
    tpot_ideal_ms: float = 0.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not 0 <= value < math.inf:
                raise UserError(f"the target {name} must be a number, 0 or more, not {value}")
        if self.ttft_ms is None and (self.alone_multiple or self.ttft_ideal_ms):
            raise UserError("an ideal TTFT or a multiple of the time alone needs a TTFT limit")
        if self.tpot_ms is None and self.tpot_ideal_ms:
            raise UserError("an ideal TPOT needs a TPOT limit")
        if self.ttft_ms is None and self.tpot_ms is None:
            raise UserError("targets need a TTFT limit, a TPOT limit or both")
        for metric, ideal, limit in (
            ("TTFT", self.ttft_ideal_ms, self.ttft_ms),
            ("TPOT", self.tpot_ideal_ms, self.tpot_ms),
        ):
            if limit is not None and ideal >= limit:
                raise UserError(f"the {metric} limit, {limit:g} ms, must be above {ideal:g} ms")

    def is_met(self, result: RequestResult) -> bool:
        return result.answered and all(x <= limit for x, _, limit in self._measures(result))

    def score(self, result: RequestResult) -> float:
        """The mean over the limits of clamp((limit - x) / (limit - ideal))², or 0 if unanswered."""
        if not result.answered:
            return 0.0
        grades = [
            min(max((limit - x) / (limit - ideal), 0.0), 1.0) ** 2
            for x, ideal, limit in self._measures(result)
        ]
        return sum(grades) / len(grades)

    def stretch(self, result: RequestResult) -> float:
        """What the limits must be multiplied by for the request to just meet them."""
        if not result.answered:
            return math.inf
        return max(x / limit for x, _, limit in self._measures(result))

    def _measures(self, result: RequestResult) -> Iterator[tuple[float, float, float]]:
        """(value, ideal, limit) for each limit that is set. One token alone meets any TPOT."""
        if self.ttft_ms is not None:
            if self.alone_multiple and result.alone_s is None:
                raise UserError("the TTFT target needs each request's time alone, which is unknown")
            allowance_ms = self.alone_multiple * (result.alone_s or 0.0) * 1000
            yield result.ttft_ms or 0.0, self.ttft_ideal_ms, self.ttft_ms + allowance_ms
        if self.tpot_ms is not None:
            yield self._between_tokens_ms(result) or 0.0, self.tpot_ideal_ms, self.tpot_ms

    def _between_tokens_ms(self, result: RequestResult) -> float | None:
        return result.tpot_ms


class ItlTargets(Targets):
    """Its second limit is an ITL target, as the server takes it: for a step, and not a token."""

    def _between_tokens_ms(self, result: RequestResult) -> float | None:
        return result.mean_itl_ms


def targets_of(result: RequestResult, shared: Targets | None) -> Targets | None:
    """A request's own limits replace the run's. Flex work is judged only by its own."""
    if result.service_tier == FLEX_TIER:
        shared = None
    if not (result.target_ttft_ms or result.target_itl_ms):
        return shared
    return _with_own_limits(shared, result.target_ttft_ms, result.target_itl_ms)


@lru_cache(typed=True)
def _with_own_limits(
    shared: Targets | None, ttft_ms: float | None, itl_ms: float | None
) -> Targets:
    limits = asdict(shared) if shared else {}
    if ttft_ms:
        limits |= {"ttft_ms": ttft_ms, "ttft_ideal_ms": 0.0, "alone_multiple": 0.0}
    if itl_ms:
        limits |= {"tpot_ms": itl_ms, "tpot_ideal_ms": 0.0}
    return (ItlTargets if itl_ms or isinstance(shared, ItlTargets) else Targets)(**limits)


# The targets that go with a built-in workload, where the user gives none.
WORKLOAD_TARGETS = {
    "trace-round1": Targets(ttft_ms=1500, tpot_ms=45, ttft_ideal_ms=100, tpot_ideal_ms=20),
}
