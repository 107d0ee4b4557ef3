"""The trade between TTFT and ITL."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from patcher.lab.results.summary import Summary


@dataclass(frozen=True)
class Point:
    """A setting's mean TTFT and p99 ITL."""

    policy: str
    knobs: Mapping[str, object]
    ttft_ms: float
    itl_ms: float


def point_of(policy: str, knobs: Mapping[str, object], summary: Summary) -> Point | None:
    ttft, itl = summary["all"]["ttft_ms"], summary["all"]["itl_ms"]
    return Point(policy, knobs, ttft["mean"], itl["p99"]) if ttft and itl else None


def frontier(points: Iterable[Point]) -> list[Point]:
    """The points that no other beats in both, from the lowest ITL to the lowest TTFT."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.itl_ms, point.ttft_ms)):
        if not best or point.ttft_ms < best[-1].ttft_ms:
            best.append(point)
    return best
