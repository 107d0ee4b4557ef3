"""The share of good requests as the request rate changes, as a table and a plot."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from patcher.lab.workload import Trace, load_trace

from .runner import Case, Runner, good
from .sections import GOOD, METRICS, best, mooncake, number, search_for
from .settings import ADAPTIVE, DEFAULTS, TARGET_MS, stock

# Requests per second, falling, and the percentage that is good.
Curve = list[tuple[float, float]]
# A search of one setting at a time can miss it.
HEADLINE_WINNER = stock(2048, 64, "adaptive T")
COLOURS = {"stock defaults": "#999999", "best stock": "#e69f00", "adaptive": "#0072b2"}


def rates(runner: Runner, traces: Path) -> Iterator[str]:
    for workload, curves in _workloads(runner, traces).items():
        rows = [
            [f"{points[0][0]:.2f}", *(number(share) for _, share in points)]
            for points in zip(*curves.values(), strict=True)
        ]
        rows.append(["Highest rate at 90% good", *map(_rate_at_90, curves.values())])
        yield runner.table([f"{workload}, requests/s", *(f"{c}, % good" for c in curves)], rows)


def plot(runner: Runner, traces: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    figure.suptitle("vLLM 0.35.0's scheduler, in modelled time")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (workload, curves) in zip(panels, _workloads(runner, traces).items(), strict=True):
        for name, curve in curves.items():
            axes.plot(*zip(*curve, strict=True), marker="o", label=name, color=COLOURS[name])
        axes.axhline(90, color="black", linewidth=0.6, linestyle=":")
        axes.set(title=workload, xlabel="Requests per second", ylim=(0, 103), xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Good requests, %")
    panels[0].legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=110)


def _workloads(runner: Runner, traces: Path) -> dict[str, dict[str, Curve]]:
    return {
        "Mooncake": _curves(runner, mooncake(traces), (2.6, 3.2, 4, 5, 7, 10)),
        # Any faster is past the modelled GPU's capacity, where a share of good requests misleads.
        "mixed": _curves(runner, load_trace("mixed"), (0.92, 1, 1.25, 2, 4)),
    }


def _curves(runner: Runner, base: Trace, time_scales: tuple[float, ...]) -> dict[str, Curve]:
    ours, rivals = ADAPTIVE, runner.rivals([HEADLINE_WINNER])

    def points(trace: Trace) -> list[tuple[float, float]]:
        case = Case(trace.name, trace, good(TARGET_MS))
        runs = search_for(runner, case, GOOD) | runner.run(case, [ours, *rivals])
        shares = (METRICS[GOOD](runs[DEFAULTS]), best(runs, GOOD)[0], METRICS[GOOD](runs[ours]))
        return [(len(trace.requests) / trace.requests[-1].arrival_s, share) for share in shares]

    by_rate = runner.each(points, map(base.scale_time, time_scales))
    return {name: [each[at] for each in by_rate] for at, name in enumerate(COLOURS)}


def _rate_at_90(curve: Curve) -> str:
    for (high, missed), (low, met) in itertools.pairwise(curve):
        if missed < 90 <= met:
            return f"{low + (high - low) * (met - 90) / (met - missed):.2f}"
    return "outside the range"
