"""The benchmark's tables."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.data import MOONCAKE
from patcher.lab.report.text import format_table
from patcher.lab.results import Summary
from patcher.lab.sim.cost import REFERENCE, SMOOTH
from patcher.lab.workload import Trace, load_trace

from .runner import SMOOTH_HYBRID, Case, Runner, Runs, good
from .settings import (
    ADAPTIVE,
    BUDGETS,
    DEFAULTS,
    FOR_LATENCY,
    SLOTS,
    TARGET_MS,
    THRESHOLDS,
    Setting,
    policy,
    stock,
    with_target,
    without_and_with_target,
)


def _mean_request_s(summary: Summary) -> float:
    """From arrival to the last token: the first one's wait, and a gap for each of the others."""
    group = summary["all"]
    if group["failed"] or group["unfinished"]:
        return math.inf
    tokens = group["output_tokens_per_s"] / group["requests_per_s"]
    return (group["ttft_ms"]["mean"] + (tokens - 1) * group["itl_ms"]["mean"]) / 1000


GOOD, MEAN_TTFT, SHORT_TTFT = "Good, %", "Mean TTFT, s", "Short prompts' p99 TTFT, s"
ITL, WORST_TTFT, TOTAL = "p99 ITL, ms", "Worst TTFT, s", "Total time, s"
MEAN_TPOT, REQUEST_TIME = "Mean TPOT, ms", "Mean request time, s"
SEARCHED = (GOOD, MEAN_TTFT, SHORT_TTFT, ITL)
METRICS: dict[str, Callable[[Summary], float]] = {
    GOOD: lambda s: 100 * s["inside_targets"],
    REQUEST_TIME: _mean_request_s,
    MEAN_TTFT: lambda s: s["all"]["ttft_ms"]["mean"] / 1000,
    SHORT_TTFT: lambda s: s["short"]["ttft_ms"]["p99"] / 1000,
    "Long prompts' mean TTFT, s": lambda s: s["long"]["ttft_ms"]["mean"] / 1000,
    WORST_TTFT: lambda s: s["all"]["ttft_ms"]["max"] / 1000,
    ITL: lambda s: s["all"]["itl_ms"]["p99"],
    MEAN_TPOT: lambda s: s["all"]["tpot_ms"]["mean"],
    TOTAL: lambda s: s["total_time_s"],
}


def mooncake(traces: Path, skip: int = 0) -> Trace:
    return load_trace(str(traces / MOONCAKE)).select(skip, 400)


def azure(traces: Path) -> Case:
    trace = load_trace(str(traces / "azure_llm_2023_conv.csv")).select(0, 1000)
    return Case("Azure, first 1,000, x 0.16", trace.scale_time(0.16), good(TARGET_MS))


def headline_cases(traces: Path) -> list[Case]:
    return [
        Case("Mooncake", mooncake(traces).scale_time(3.2), good(TARGET_MS)),
        Case("mixed", load_trace("mixed"), good(TARGET_MS)),
    ]


def at_load(runner: Runner, case: Case, load: float) -> Trace:
    """A load of 1 is the rate at which stock's defaults finish the requests, sent all at once."""
    at_once = replace(case, trace=case.trace.scale_time(0))
    busy_s = runner.run(at_once, [DEFAULTS])[DEFAULTS]["total_time_s"]
    return case.trace.scale_time(busy_s / load / case.trace.requests[-1].arrival_s)


def search_for(runner: Runner, case: Case, metric: str) -> Runs:
    sign = 1 if metric == GOOD else -1
    return runner.search(case, FOR_LATENCY, lambda summary: sign * METRICS[metric](summary))


def best(runs: Runs, metric: str) -> tuple[float, Setting]:
    choose = max if metric == GOOD else min
    winner = choose((s for s in runs if not s.patched), key=lambda s: METRICS[metric](runs[s]))
    return METRICS[metric](runs[winner]), winner


def number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def headline(runner: Runner, traces: Path) -> Iterator[str]:
    ours = (SLOTS, *without_and_with_target("adaptive"))
    for case in (replace(smooth, machine=REFERENCE) for smooth in headline_cases(traces)):
        grid = [stock(budget, threshold) for budget in BUDGETS for threshold in THRESHOLDS[2:]]
        grid += [stock(budget, 256, "adaptive T") for budget in BUDGETS]
        grid += [stock(budget, t, "window") for budget in (1024, 4096) for t in (0, 256)]
        runs = runner.run(case, (*runner.rivals(grid), *ours))
        for metric in (*SEARCHED, REQUEST_TIME):
            runs |= search_for(runner, case, metric)
        rows = []
        for metric, read in METRICS.items():
            value, winner = best(runs, metric)
            figures = (number(read(runs[setting])) for setting in (DEFAULTS, *ours))
            rows.append([metric, *figures, number(value), winner.name])
        header = [case.name, "stock defaults", *(s.name for s in ours)]
        yield runner.table([*header, "best stock", "Best stock's setting"], rows)


def hybrid(runner: Runner, traces: Path) -> Iterator[str]:
    search = [stock(b, t) for b in (1200, 2200, 4096, 8192) for t in (0, 1072, 2144) if t < b]
    search += [stock(b, 0, "window") for b in (1200, 2200, 8192)]
    search = runner.rivals(search) or [DEFAULTS]
    ours = [
        policy("trace-round1", "slots, profile trace-round1"),
        ADAPTIVE,
        *(with_target("adaptive", target_ms) for target_ms in (25, 50, 100, 200)),
    ]
    case = Case("trace-round1", load_trace("trace-round1"), good(TARGET_MS), SMOOTH_HYBRID)
    runs = runner.run(case, search + ours)
    points = {s: (METRICS[MEAN_TTFT](run), METRICS[MEAN_TPOT](run)) for s, run in runs.items()}

    def beaten(setting: Setting) -> bool:
        ttft, tpot = points[setting]
        return any(points[rival][0] < ttft and points[rival][1] < tpot for rival in search)

    rows = [
        [
            s.name if s.patched else f"stock {s.name}",
            *map(number, points[s]),
            "yes" * beaten(s) or "no",
        ]
        for s in (*(s for s in search if s == DEFAULTS or not beaten(s)), *ours)
    ]
    yield format_table(["trace-round1, hybrid", MEAN_TTFT, MEAN_TPOT, "Stock wins both"], rows)


def further_cases(runner: Runner, traces: Path) -> Iterator[str]:
    mixed, usual = load_trace("mixed"), good(TARGET_MS)
    slower, faster = (replace(SMOOTH, cost=SMOOTH.cost.scaled(x)) for x in (3, 1 / 3))
    cases = [
        *(
            Case(f"Mooncake from {n}, x 3.6", mooncake(traces, n).scale_time(3.6), usual)
            for n in (4000, 9000)
        ),
        *(Case(f"mixed, seed {n}", load_trace("mixed", seed=n), usual) for n in (1, 2)),
        azure(traces),
        Case("mixed, 3 x slower, all times x 3", mixed.scale_time(3), good(150), slower),
        Case("mixed, 3 x slower, arrivals x 3", mixed.scale_time(3), usual, slower),
        Case("mixed, 3 x faster, arrivals / 3", mixed.scale_time(1 / 3), usual, faster),
    ]

    def row(case: Case) -> list[str]:
        ours = ADAPTIVE
        runs = runner.run(case, [ours])
        for metric in SEARCHED:
            runs |= search_for(runner, case, metric)
        pairs = (f"{number(METRICS[m](runs[ours]))} / {number(best(runs, m)[0])}" for m in SEARCHED)
        ratios = (
            f"{METRICS[m](runs[ours]) / METRICS[m](runs[DEFAULTS]):.2f}"
            for m in (WORST_TTFT, TOTAL)
        )
        return [case.name, *pairs, *ratios]

    rival = "best stock" if runner.tunes_stock else "stock defaults"
    header = [f"adaptive / {rival}", *SEARCHED, "Worst TTFT, x first-come", "Total, x"]
    yield format_table(header, runner.each(row, cases))
