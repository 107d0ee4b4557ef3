"""Order statistics of a list of numbers."""

from collections.abc import Iterable
from typing import TypedDict


class Spread(TypedDict):
    min: float
    p50: float
    p95: float
    max: float
    mean: float


def spread(values: Iterable[float]) -> Spread:
    """Percentiles are by nearest rank, so each is a value that occurs. Needs one value."""
    ordered = sorted(values)
    count = len(ordered)
    return Spread(
        min=ordered[0],
        p50=ordered[(count * 50 - 1) // 100],
        p95=ordered[(count * 95 - 1) // 100],
        max=ordered[-1],
        mean=round(sum(ordered) / count, 3),
    )
