"""Undo the bursts that a coarse logging clock makes out of steady traffic."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median_low, pvariance

from patcher.lab.workload.trace import Trace

_FINEST_S, _COARSEST_S = 0.02, 61.0
_JITTER = 0.02  # Of a tick.
_MIN_TICKS = 8
_MIN_TIED_SHARE = 0.1
# Random arrivals have a variance of about their mean; a load generator's waves have next to none.
_MIN_DISPERSION = 0.25


def spread_ticks(trace: Trace) -> Trace:
    """Space the requests of each tick evenly across it, if the trace's clock is coarse."""
    if trace.synthetic or trace.is_closed_loop:
        return trace
    counts = Counter(request.arrival_s for request in trace.requests)
    tick_s = _tick(counts)
    if tick_s is None:
        return trace
    arrivals = sorted(
        round(start + tick_s * place / count, 6)
        for start, count in counts.items()
        for place in range(count)
    )
    requests = [r._replace(arrival_s=at) for r, at in zip(trace.requests, arrivals, strict=True)]
    note = (
        f"the clock ticks every {tick_s:.3g} s, so arrivals are spread evenly inside each tick; "
        "--raw-times keeps them together"
    )
    return replace(trace, requests=requests, notes=(*trace.notes, note))


def _tick(counts: Counter[float]) -> float | None:
    """The step of the grid that the times lie on, unless requests share them on purpose."""
    tied_share = 1 - len(counts) / counts.total()
    if len(counts) < _MIN_TICKS or tied_share < _MIN_TIED_SHARE:
        return None
    gaps = [later - earlier for earlier, later in pairwise(counts)]
    shortest = min(gaps)
    single = [gap for gap in gaps if gap <= shortest * (1 + 2 * _JITTER)]
    tick_s = median_low(single)
    if not _FINEST_S <= tick_s <= _COARSEST_S:
        return None
    if any(abs(gap / tick_s - round(gap / tick_s)) > _JITTER for gap in gaps):
        return None
    # Traffic dense enough to share a tick also fills the next one; real bursts stand apart.
    if len(single) / len(gaps) < tied_share / 2:
        return None
    extra = [count - 1 for count in counts.values()][1:-1]  # The ends may be parts of a tick.
    return tick_s if pvariance(extra) > _MIN_DISPERSION * fmean(extra) else None
