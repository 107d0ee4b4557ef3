"""Closed loops of agent sessions, whose histories may outgrow the KV cache."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from patcher.lab.report.text import format_table
from patcher.lab.results import Summary, Targets
from patcher.lab.sim.cost import SMOOTH
from patcher.lab.workload import Trace, load_trace
from patcher.lab.workload.builtin import generate

from .runner import SMOOTH_HYBRID, Case, Runner
from .sections import GOOD, METRICS, WORST_TTFT, azure, headline_cases, number
from .settings import ADAPTIVE, DEFAULTS, TARGET_MS, Setting, Space, policy, with_target

SECONDS, LONGEST_PAUSE_S = 1800, 60
RECORDED = "claude_code"
OUTGROWN = ("32 synthetic agents", "16 recorded sessions", "48 recorded sessions, host tier")
TARGETS = Targets(ttft_ms=2000, tpot_ms=50)
TIER_GIB = round(1_600_000 * SMOOTH.kv_bytes_per_token / 2**30, 1)
# The recordings share prefixes in blocks of 64 tokens. Smaller ones only take longer to run.
COARSE = replace(SMOOTH, shape=replace(SMOOTH.shape, block_size=64))
FOR_SESSIONS = Space(
    {
        "sequences": (2, 4, 6, 10, 256),
        "extra": ("", "window"),
        "budget": (1024, 2048, 8192),
        "threshold": (512, 0),
    },
    {"sequences": 6, "extra": "window", "budget": 2048, "threshold": 0},
)


def _cold_wait_s(case: Case) -> int:
    return 600 if "kv_offloading_size" in case.arguments else 360


def holding_for(case: Case) -> Setting:
    return policy("agents", max_cold_wait_s=_cold_wait_s(case))


def _per_second(summary: Summary) -> float:
    return summary["all"]["requests_per_s"] or 0.0


def session_cases(traces: Path, is_held_out: bool = False) -> list[Case]:
    synthetic, recorded = generate("agents"), load_trace(str(traces / RECORDED))
    if is_held_out:
        synthetic, recorded = generate("agents", 1), _last_first(recorded)
    few, many = (synthetic.paced(count, None, SECONDS) for count in (8, 32))
    some, more = (recorded.paced(count, LONGEST_PAUSE_S, SECONDS) for count in (16, 48))
    tier: dict[str, object] = {"kv_offloading_size": TIER_GIB}
    return [
        Case("8 synthetic agents", few, TARGETS),
        Case("32 synthetic agents", many, TARGETS),
        Case("32 synthetic agents, hybrid", many, TARGETS, SMOOTH_HYBRID),
        Case("16 recorded sessions", some, TARGETS, COARSE),
        Case("16 recorded sessions, host tier", some, TARGETS, COARSE, tier),
        Case("48 recorded sessions, host tier", more, TARGETS, COARSE, tier),
    ]


def sessions(runner: Runner, traces: Path) -> Iterator[str]:
    yield _table(runner, session_cases(traces))


def held_out(runner: Runner, traces: Path) -> Iterator[str]:
    """The cases that outgrow the cache, on a draw and in an order that nothing was developed on."""
    cases = session_cases(traces, is_held_out=True)
    yield _table(runner, [case for case in cases if case.name in OUTGROWN])


def _last_first(trace: Trace) -> Trace:
    """A closed loop starts sessions in the order of their first requests."""
    order = list(dict.fromkeys(request.session for request in trace.requests))
    requests = sorted(trace.requests, key=lambda request: -order.index(request.session))
    return replace(trace, requests=requests)


def _table(runner: Runner, cases: list[Case]) -> str:
    def row(case: Case) -> list[str]:
        runs = runner.search(case, FOR_SESSIONS, _per_second)
        winner = max(runs, key=lambda setting: _per_second(runs[setting]))
        targeted = with_target("agents", TARGET_MS, max_cold_wait_s=_cold_wait_s(case))
        ours = runner.run(case, [holding_for(case), targeted])
        cells = (
            f"{number(_per_second(run))}, {METRICS[GOOD](run):.0f}%, "
            f"{number(METRICS[WORST_TTFT](run))} s"
            for run in (runs[DEFAULTS], runs[winner], *ours.values())
        )
        return [case.name, *cells, f"{winner.name} (of {len(runs)})"]

    header = ["Turns/s, good, worst TTFT", "stock defaults", "best stock", "agents"]
    header += [f"agents, {TARGET_MS} ms", "Best stock's setting"]
    return runner.table(header, runner.each(row, cases))


def other_traffic(runner: Runner, traces: Path) -> Iterator[str]:
    """Holding cold prompts back should cost nothing where requests do not come back."""
    rows = []
    for case in (*headline_cases(traces), azure(traces)):
        plain, holding = runner.run(case, [ADAPTIVE, holding_for(case)]).values()
        readers = (_per_second, METRICS[GOOD])
        rows.append([case.name, *(f"{number(r(holding))} / {number(r(plain))}" for r in readers)])
    yield format_table(["agents / adaptive", "Requests/s", GOOD], rows)
