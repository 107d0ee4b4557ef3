"""How two runs differ, and how sure that is.

Requests that queue together share their fate, so the bootstrap draws whole blocks of them, in
order of arrival. Where both runs had the same prompts, it draws the same blocks of each. The
figures share the 5%, or one of so many would differ by chance.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import exp, log, nan
from typing import Literal, NamedTuple, TypeAlias

from patcher.extras import needs_analysis_extra
from patcher.lab.results.record import DEFAULT_TIER, RequestResult
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.summary import Group, Metric, Statistic, Summary
from patcher.lab.results.targets import Targets, targets_of

with needs_analysis_extra("comparing runs"):
    import numpy as np
    from numpy.typing import NDArray
    from scipy.special import stdtrit

CONFIDENCE = 0.95
FEWEST_REQUESTS = 6
_SHORTEST_MS, _WIDEST = 0.001, 30.0
_RESAMPLES, _MOST_BLOCKS = 400, 20
# Two runs of one setting differ by about this much, which no interval within them can see.
_SMALLEST_CHANGE, _SMALLEST_SHARE_CHANGE = 0.05, 0.01

Values: TypeAlias = NDArray[np.float64]
Verdict = Literal["better", "worse", "differs", "no clear difference", "no interval"]


class Figure(NamedTuple):
    metric: Metric | Literal["inside_targets", "failed"]
    statistic: Statistic = "mean"

    @property
    def is_share(self) -> bool:
        return self.metric in ("inside_targets", "failed")


_FIGURES = (
    Figure("inside_targets"),
    Figure("failed"),
    Figure("ttft_ms"),
    Figure("ttft_ms", "p90"),
    Figure("tpot_ms"),
    Figure("tpot_ms", "p90"),
    Figure("itl_ms", "p99"),
)


@dataclass(frozen=True)
class Difference:
    group: str  # all, short, long, or a class.
    figure: Figure
    a: float
    b: float
    interval: tuple[float, float] | None  # Of b - a.
    same_settings: bool = False  # Then no setting can take the credit or the blame.

    @property
    def verdict(self) -> Verdict:
        """For B."""
        if self.interval is None:
            return "no interval"
        (low, high), change = self.interval, self.b - self.a
        smallest = _SMALLEST_SHARE_CHANGE if self.figure.is_share else _SMALLEST_CHANGE * self.a
        if low <= 0 <= high or abs(change) < smallest:
            return "no clear difference"
        if self.same_settings:
            return "differs"
        return "better" if (change > 0) == (self.figure.metric == "inside_targets") else "worse"

    def as_json(self) -> dict[str, object]:
        own = {"a": self.a, "b": self.b, "interval": self.interval, "verdict": self.verdict}
        return {"group": self.group, **self.figure._asdict(), **own}


def is_paired(a: Sequence[RequestResult], b: Sequence[RequestResult]) -> bool:
    return bool(a) and sorted(map(_kind, a)) == sorted(map(_kind, b))


def has_same_settings(a: ReportedRun, b: ReportedRun) -> bool:
    return a.policy == b.policy != ReportedRun.policy and a.knobs == b.knobs


def differences(a: ReportedRun, b: ReportedRun, targets: Targets | None) -> list[Difference]:
    """Both summaries must split short from long alike, and be judged by `targets`."""
    ours, theirs = (sorted(run.results, key=lambda r: r.arrival_s) for run in (a, b))
    if paired := is_paired(ours, theirs):
        partners = dict(
            zip(map(id, sorted(ours, key=_kind)), sorted(theirs, key=_kind), strict=True)
        )
        theirs = [partners[id(result)] for result in ours]
    measured = []
    for name, groups, belongs in _groups(a.summary, b.summary):
        members = [[r for r in results if belongs(r)] for results in (ours, theirs)]
        for figure in _FIGURES:
            before, after = (_reported(group, figure) for group in groups)
            if (
                before is None
                or after is None
                or (figure.metric == "failed" and before == after == 0)
            ):
                continue
            samples = [np.array([_sample(r, figure, targets) for r in each]) for each in members]
            measured.append((name, figure, before, after, _error(samples, figure, paired)))
    found, risk = [], (1 - CONFIDENCE) / max(1, sum(each[-1] is not None for each in measured))
    for name, figure, before, after, error in measured:
        interval = None
        if error:
            margin = error[0] * float(stdtrit(error[1] - 1, 1 - risk / 2))
            interval = _interval(before, after, margin, figure)
        found.append(Difference(name, figure, before, after, interval, has_same_settings(a, b)))
    return found


def _kind(result: RequestResult) -> tuple[int, str]:
    return result.prompt_tokens, result.service_tier or DEFAULT_TIER


def _groups(
    a: Summary, b: Summary
) -> Iterator[tuple[str, tuple[Group, Group], Callable[[RequestResult], bool]]]:
    yield "all", (a["all"], b["all"]), lambda _: True
    if all(run["short"]["requests"] and run["long"]["requests"] for run in (a, b)):
        yield "short", (a["short"], b["short"]), lambda r: r.prompt_tokens <= a["short_tokens"]
        yield "long", (a["long"], b["long"]), lambda r: r.prompt_tokens > a["short_tokens"]
    for tier in sorted(a["classes"].keys() & b["classes"].keys()):
        groups = a["classes"][tier], b["classes"][tier]
        yield f"class {tier}", groups, lambda r, tier=tier: _kind(r)[1] == tier  # type: ignore[misc]


def _reported(group: Group, figure: Figure) -> float | None:
    if figure.metric == "inside_targets":
        return group["inside_targets"]
    if figure.metric == "failed":
        return group["failed"] / max(1, group["requests"])
    distribution = group[figure.metric]
    return distribution[figure.statistic] if distribution else None


def _sample(result: RequestResult, figure: Figure, targets: Targets | None) -> float:
    """NaN where the request has no such value."""
    if figure.metric == "inside_targets":
        return float(own.is_met(result)) if (own := targets_of(result, targets)) else nan
    values = {"failed": result.failed, "ttft_ms": result.ttft_ms, "tpot_ms": result.tpot_ms}
    return nan if (value := values.get(figure.metric)) is None else float(value)


def _interval(a: float, b: float, margin: float, figure: Figure) -> tuple[float, float]:
    if figure.is_share:
        return max(0.0, b - margin) - a, min(1.0, b + margin) - a
    return b / exp(margin := min(margin, _WIDEST)) - a, b * exp(margin) - a


def _error(samples: list[Values], figure: Figure, paired: bool) -> tuple[float, int] | None:
    """The standard error, for a time of its logarithm, and the number of blocks behind it."""
    fewest = min(int(np.isfinite(values).sum()) for values in samples)
    if fewest < FEWEST_REQUESTS:
        return None
    count = min(_MOST_BLOCKS, round(fewest ** (2 / 3)))
    draws = np.random.default_rng(0).integers(count, size=(2, _RESAMPLES, count))
    statistics = []
    for values, drawn in zip(samples, (draws[0], draws[0 if paired else 1]), strict=True):
        blocks = [block[np.isfinite(block)] for block in np.array_split(values, count)]
        resamples = (np.concatenate([blocks[at] for at in each]) for each in drawn)
        statistics.append([_statistic(each, figure) for each in resamples])
    error = np.nanstd(np.diff(statistics, axis=0)) * (count / (count - 1)) ** 0.5
    return float(error), count


def _statistic(values: Values, figure: Figure) -> float:
    if not values.size:
        return nan
    value = float(values.mean() if figure.statistic == "mean" else np.percentile(values, 90))
    return value if figure.is_share else log(max(value, _SHORTEST_MS))
