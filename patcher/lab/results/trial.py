"""What a trial shows, and how sure that is.

A figure pools all of an arm's counted requests. Its error comes from resampling whole pairs of
blocks, as requests that queue together share their fate. Most of that error is in which arm
drew the bursts, so times are adjusted to equal load. The intervals are a confidence sequence (the
t-mixture of Wang and Ramdas, arXiv 2310.03722), and the figures share the 5%. So the stated
confidence is for all of them at once, and for every look at a running trial.
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from patcher.extras import needs_analysis_extra
from patcher.lab.results.trial_evidence import (
    KEPT_UP,
    LATE_TIME,
    LATE_WAIT,
    LOAD,
    LOST_CACHE,
    Figure,
    Values,
)
from patcher.policy.recorder.layout import GAP_BINS_PER_DOUBLING

with needs_analysis_extra("reading a trial"):
    import numpy as np
    from scipy.stats import bootstrap

CONFIDENCE = 0.95
SHARES = ("inside_targets", "answered")
_HIGHER_IS_BETTER = (*SHARES, "requests_per_s")
# Smaller changes are not called better or worse.
_SMALLEST_CHANGE, _SMALLEST_SHARE_CHANGE = math.log(1.05), math.log(1.01)
# These decide whether two arms are alike.
_MAIN = (Figure("all", "ttft_ms"), Figure("all", "request_ms"))
_RESAMPLES, _MOST_PAIRS = 400, 100_000
# Pairs that agree exactly, as when no request has missed yet, still leave this much doubt.
_LEAST_ERROR = 0.005
_FEWEST_FOR_A_P99 = 200
_FEWEST_TO_ADJUST, _MOST_LUCK = 5, 3.5
# The arms contaminate each other beyond these shares, or beyond a clear ratio for `KEPT_UP`.
_MOST = {LATE_WAIT: 0.2, LATE_TIME: 0.2, LOST_CACHE: 0.5}
_MOST_HANDED_OVER = math.log(1.1)

Verdict = Literal["better", "worse", "mixed", "alike", "too early", "contaminated"]


@dataclass(frozen=True)
class Estimate:
    figure: Figure
    stock: float
    policy: float
    # The ratio's logarithm, its standard error, and how many equal pairs the data is worth.
    change: float
    error: float
    pairs: float
    risk: float

    @property
    def ratio(self) -> float:
        return math.exp(self.change)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Of the ratio. None while nothing can be ruled out."""
        if not (margin := self.margin()) < math.log(1e6):
            return None
        return math.exp(self.change - margin), math.exp(self.change + margin)

    @property
    def smallest(self) -> float:
        return _SMALLEST_SHARE_CHANGE if self.figure.metric in SHARES else _SMALLEST_CHANGE

    @property
    def leaning(self) -> Literal["better", "worse"] | None:
        """For the policy, whether or not it is sure."""
        if abs(self.change) < self.smallest:
            return None
        is_better = (self.change > 0) == (self.figure.metric in _HIGHER_IS_BETTER)
        return "better" if is_better else "worse"

    @property
    def verdict(self) -> Literal["better", "worse"] | None:
        return self.leaning if self.margin() < abs(self.change) else None

    def margin(self, times_as_long: float = 1.0) -> float:
        """Half the interval's width, in logarithms."""
        n = self.pairs * times_as_long
        share = (1 - (self.risk**2 / (n + 1)) ** (1 / n)) * (n + 1) / n if n > 1 else 1.0
        if share >= 1:
            return math.inf
        return self.error * math.sqrt(n * share / (1 - share) / times_as_long)


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    estimates: list[Estimate]
    pairs: int
    # The checks that failed, each with its measure.
    contamination: dict[Figure, float]
    # If too early: how many more pairs it takes, should the arms stay as far apart as now.
    more_pairs: int | None = None


def conclude(cells: Mapping[Figure, Values]) -> Conclusion:
    pairs = len(cells[KEPT_UP])
    found = _estimates(cells) if pairs else {}
    estimates = [each for figure, each in found.items() if figure.group != "check"]
    contamination = {
        check: worst
        for check, most in _MOST.items()
        if check in found and (worst := max(found[check].stock, found[check].policy)) > most
    }
    if (kept := found.get(KEPT_UP)) and kept.verdict and abs(kept.change) > _MOST_HANDED_OVER:
        contamination[KEPT_UP] = kept.ratio
    if contamination:
        return Conclusion("contaminated", estimates, pairs, contamination)
    if verdicts := {each.verdict for each in estimates if each.verdict}:
        return Conclusion("mixed" if len(verdicts) > 1 else verdicts.pop(), estimates, pairs, {})
    if not estimates or pairs < 2:
        return Conclusion("too early", estimates, pairs, {})
    main = [each for each in estimates if each.figure in _MAIN]
    if main and all(abs(each.change) + each.margin() < each.smallest for each in main):
        return Conclusion("alike", estimates, pairs, {})
    # Until some figure is clear, or the main ones are both known to be alike.
    clear = [_pairs_until(e, abs(e.change), pairs) for e in estimates if e.leaning]
    alike = [_pairs_until(each, each.smallest - abs(each.change), pairs) for each in main]
    needed = min([*clear, max(alike, default=_MOST_PAIRS)])
    more = needed - pairs if needed < _MOST_PAIRS else None
    return Conclusion("too early", estimates, pairs, {}, more)


def _pairs_until(estimate: Estimate, margin: float, pairs: int) -> int:
    needed = pairs + 1
    while needed < _MOST_PAIRS and not estimate.margin(needed / pairs) < margin:
        needed = math.ceil(1.1 * needed)
    return needed


def _estimates(cells: Mapping[Figure, Values]) -> dict[Figure, Estimate]:
    """Of the figures that both arms have."""
    counts = {f: c.sum(axis=2) if f.statistic == "p99" else c[..., 1] for f, c in cells.items()}
    known = {figure: c for figure, c in cells.items() if counts[figure].sum(axis=0).all()}
    pairs = len(cells[KEPT_UP])
    risk = (1 - CONFIDENCE) / max(1, sum(figure.group != "check" for figure in known))

    def changes(drawn: Values, axis: int = -1) -> Values:
        weights = np.apply_along_axis(np.bincount, axis, drawn, minlength=pairs).astype(float)
        return np.array([_change(_pooled(figure, c, weights)) for figure, c in known.items()])

    resampled = np.full((len(known), 1), math.nan)
    if pairs > 1:
        with warnings.catch_warnings(action="ignore"):  # A resample may lack a rare group.
            options = {"n_resamples": _RESAMPLES, "method": "percentile", "random_state": 0}
            drawn = bootstrap((np.arange(pairs),), changes, vectorized=True, **options)
        resampled = drawn.bootstrap_distribution
    draws, found = dict(zip(known, resampled, strict=True)), {}
    for figure, c in known.items():
        arms, own = _pooled(figure, c, np.ones(pairs)), draws[figure]
        error = np.nanstd(own) if np.isfinite(own).any() else math.inf
        if figure.statistic == "p99" and counts[figure].sum(axis=0).min() < _FEWEST_FOR_A_P99:
            error = math.inf
        weights = counts[figure].sum(axis=1)
        worth = min(weights.sum() ** 2 / (weights**2).sum(), counts[figure].all(axis=1).sum())
        numbers = (*arms, _change(arms), max(error, _LEAST_ERROR), worth, risk)
        found[figure] = Estimate(figure, *map(float, numbers))
    load = found.get(LOAD)
    # A load that differs by more than luck is the arms' own doing, as in a closed loop.
    if load and load.error > _LEAST_ERROR and abs(load.change) < _MOST_LUCK * load.error:
        for figure, each in found.items():
            if figure.metric.endswith("_ms") and each.pairs > _FEWEST_TO_ADJUST:
                found[figure] = _at_equal_load(each, draws[figure], load, draws[LOAD])
    return found


def _at_equal_load(time: Estimate, times: Values, load: Estimate, loads: Values) -> Estimate:
    """Takes out what one arm's heavier blocks explain, by regression over the resamples."""
    if time.error == math.inf:
        return time
    times, loads = times[is_known := np.isfinite(times)], loads[is_known]
    slope = float(np.polyfit(loads, times, 1)[0])
    # The slope is itself an estimate, which costs more the further it must reach.
    doubt = math.sqrt((time.pairs + (load.change / load.error) ** 2) / (time.pairs - 2))
    shift = slope * load.change
    return replace(
        time,
        stock=time.stock * math.exp(shift / 2),
        policy=time.policy * math.exp(-shift / 2),
        change=time.change - shift,
        error=max(doubt * float(np.std(times - slope * loads)), _LEAST_ERROR),
        pairs=time.pairs - 1,
    )


def _pooled(figure: Figure, cells: Values, weights: Values) -> Values:
    """Each arm's value, with each pair counted `weights` times."""
    if figure.statistic != "p99":
        sums = np.tensordot(weights, cells, 1)
        return np.asarray(sums[..., 0] / sums[..., 1])
    used = np.flatnonzero(cells.any(axis=(0, 1)))
    below = np.tensordot(weights, cells[..., used].cumsum(axis=-1), 1)
    bins = used[(below >= 0.99 * below[..., -1:]).argmax(axis=-1)]
    return np.where(below[..., -1] > 0, 2 ** (bins / GAP_BINS_PER_DOUBLING) / 1000, math.nan)


def _change(arms: Values) -> Values:
    """A share may be zero, so an arm counts as at least a thousandth of the other."""
    floor = np.maximum(arms.max(axis=-1, keepdims=True) / 1000, 1e-12)
    return np.asarray(np.diff(np.log(np.maximum(arms, floor)))[..., 0])
