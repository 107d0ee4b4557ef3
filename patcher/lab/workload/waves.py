"""Bursts of arrivals."""

from array import array
from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise
from typing import TypedDict

from patcher.lab.workload.spread import Spread, spread

_MIN_JUMP = 5
_NOISE_MS = 1.0  # Below this, gaps differ only by the logger's jitter.


class Waves(TypedDict):
    count: int
    size: Spread
    spacing_ms: Spread  # Between neighbours in a wave.
    gap_ms: Spread  # From the last of a wave to the first of the next.


def find_waves(arrivals_s: Sequence[float]) -> Waves | None:
    """None unless the gaps between arrivals fall into a short and a clearly longer kind."""
    gaps = array("d", (round((b - a) * 1000, 3) for a, b in pairwise(arrivals_s)))
    longest_inside = _longest_gap_inside(gaps)
    if longest_inside is None:
        return None
    starts = [0, *(i + 1 for i, gap in enumerate(gaps) if gap > longest_inside), len(arrivals_s)]
    return Waves(
        count=len(starts) - 1,
        size=spread(b - a for a, b in pairwise(starts)),
        spacing_ms=spread(gap for gap in gaps if gap <= longest_inside),
        gap_ms=spread(gap for gap in gaps if gap > longest_inside),
    )


def _longest_gap_inside(gaps: Sequence[float]) -> float | None:
    # Waves average two requests or more, so at least half of the gaps lie inside them.
    upper_half = sorted(gaps)[(len(gaps) - 1) // 2 :]
    jumps = ((b / max(a, _NOISE_MS), a) for a, b in pairwise(upper_half))
    jump, below = max(jumps, default=(0.0, 0.0))
    return below if jump >= _MIN_JUMP else None


def peak_per_second(arrivals_s: Sequence[float]) -> int:
    """The most arrivals in any one second."""
    # Times are whole microseconds.
    return max(bisect(arrivals_s, at + 0.9999995) - first for first, at in enumerate(arrivals_s))
