"""Measured step times, for models whose shape the cost model's formula does not follow."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True)
class Curve:
    """The time of a step's layers, without attention, by the tokens in the step."""

    tokens: tuple[int, ...]  # Rising.
    ms: tuple[float, ...]

    @classmethod
    def through(cls, ms_by_tokens: dict[int, float]) -> "Curve":
        return cls(*zip(*sorted(ms_by_tokens.items()), strict=True))

    def ms_at(self, tokens: float) -> float:
        sizes, ms = self.tokens, self.ms
        above = bisect_right(sizes, tokens)
        if not above:
            return ms[0]
        if above == len(sizes):  # The last segment's slope may be noise, and even negative.
            return ms[-1] * tokens / sizes[-1]
        below = above - 1
        share = (tokens - sizes[below]) / (sizes[above] - sizes[below])
        return ms[below] + share * (ms[above] - ms[below])

    def scaled(self, factor: float) -> "Curve":
        return Curve(self.tokens, tuple(factor * ms for ms in self.ms))
