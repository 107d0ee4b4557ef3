"""The benchmark's tables."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.simulator_speed import MOONCAKE
from patcher.report.text import format_table
from patcher.results import Summary
from patcher.sim.cost import REFERENCE, REFERENCE_HYBRID, Machine
from patcher.workload import Trace, load_trace

from .runner import Runner, good
from .settings import DEFAULTS, SLOTS, STOCK_SEARCH, Setting, adaptive, policy, stock

TARGET_MS = 50
GOOD, MEAN_TTFT, SHORT_TTFT = "Good, %", "Mean TTFT, s", "Short prompts' p99 TTFT, s"
ITL, WORST_TTFT, TOTAL = "p99 ITL, ms", "Worst TTFT, s", "Total time, s"
MEAN_TPOT = "Mean TPOT, ms"
METRICS: dict[str, Callable[[Summary], float]] = {
    GOOD: lambda s: 100 * s["inside_targets"],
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


def best(runs: dict[Setting, Summary], metric: str) -> tuple[float, Setting]:
    choose = max if metric == GOOD else min
    winner = choose((s for s in runs if not s.patched), key=lambda s: METRICS[metric](runs[s]))
    return METRICS[metric](runs[winner]), winner


def number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def headline(runner: Runner, traces: Path) -> Iterator[str]:
    ours = (SLOTS, adaptive(TARGET_MS))
    cases = {"Mooncake": mooncake(traces).scale_time(3.2), "mixed": load_trace("mixed")}
    for name, trace in cases.items():
        runs = runner.run(trace, REFERENCE, (*STOCK_SEARCH, *ours), good(TARGET_MS))
        rows = []
        for metric, read in METRICS.items():
            value, winner = best(runs, metric)
            figures = (number(read(runs[setting])) for setting in (DEFAULTS, *ours))
            rows.append([metric, *figures, number(value), winner.name])
        header = [name, "stock defaults", *(s.name for s in ours), "best stock", "its setting"]
        yield format_table(header, rows)


def hybrid(runner: Runner, traces: Path) -> Iterator[str]:
    search = [stock(b, t) for b in (1200, 2200, 4096, 8192) for t in (0, 1072, 2144) if t < b]
    search += [stock(b, 0, "window") for b in (1200, 2200, 8192)]
    ours = [
        policy("trace-round1", "slots, profile trace-round1"),
        *map(adaptive, (25, 50, 100, 200)),
    ]
    runs = runner.run(load_trace("trace-round1"), REFERENCE_HYBRID, search + ours, good(TARGET_MS))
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
    azure = load_trace(str(traces / "azure_llm_2023_conv.csv")).select(0, 1000)
    mixed = load_trace("mixed")
    slower, faster = (replace(REFERENCE, cost=REFERENCE.cost.scaled(x)) for x in (3, 1 / 3))
    cases: list[tuple[str, Trace, Machine, float]] = [
        *(
            (f"Mooncake from {n}, x 3.6", mooncake(traces, n).scale_time(3.6), REFERENCE, 50)
            for n in (4000, 9000)
        ),
        *((f"mixed, seed {n}", load_trace("mixed", seed=n), REFERENCE, 50) for n in (1, 2)),
        ("Azure, first 1,000, x 0.16", azure.scale_time(0.16), REFERENCE, 50),
        ("mixed, 3 x slower, all times x 3", mixed.scale_time(3), slower, 150),
        ("mixed, 3 x slower, arrivals x 3", mixed.scale_time(3), slower, 50),
        ("mixed, 3 x faster, arrivals / 3", mixed.scale_time(1 / 3), faster, 50),
    ]
    shown = (GOOD, MEAN_TTFT, SHORT_TTFT, ITL)
    rows = []
    for name, trace, machine, target_ms in cases:
        ours = adaptive(target_ms)
        runs = runner.run(trace, machine, (*STOCK_SEARCH, ours), good(target_ms))
        pairs = (f"{number(METRICS[m](runs[ours]))} / {number(best(runs, m)[0])}" for m in shown)
        ratios = (
            f"{METRICS[m](runs[ours]) / METRICS[m](runs[DEFAULTS]):.2f}"
            for m in (WORST_TTFT, TOTAL)
        )
        rows.append([name, *pairs, *ratios])
    yield format_table(
        ["adaptive / best stock", *shown, "Worst TTFT, x first-come", "Total, x"], rows
    )
