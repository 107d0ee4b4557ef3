"""Chat beside flex work, and overload."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from patcher.lab.report.text import format_table
from patcher.lab.results import Summary, Targets
from patcher.lab.results.record import DEFAULT_TIER, FLEX_TIER
from patcher.lab.workload import Request, Trace
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree

from .runner import Case, Runner
from .sections import at_load, headline_cases, number
from .settings import BUDGETS, DEFAULTS, THRESHOLDS, Space, without_and_with_target

SECONDS, CHAT_RATE, OUTPUT = 120, 2, 200
CHAT_TARGETS = Targets(ttft_ms=500, tpot_ms=50)
# More clients than sequences, each with more requests than it can finish, keep a queue waiting.
FLEX_CLIENTS, FLEX_REQUESTS_EACH = 300, 20
FOR_PRIORITY = Space(
    {"sequences": (16, 32, 64, 128, 256), "budget": BUDGETS, "threshold": THRESHOLDS},
    {"sequences": 128, "budget": 1024, "threshold": 0},
)
LOADS = (1, 1.5, 2, 3)
OVERLOAD_TARGETS = Targets(ttft_ms=2000, tpot_ms=50)
FOR_OVERLOAD = Space(
    {"queue": tuple(2**n for n in range(11, 20)), "threshold": THRESHOLDS, "budget": BUDGETS},
    {"queue": 2**15, "threshold": 512, "budget": 1024},
)


def _traffic(chat: bool, flex: bool) -> Trace:
    tree, requests = PrefixTree(), []

    def request(name: str, arrival_s: float, prompt: int) -> Request:
        return Request(name, arrival_s, prompt, OUTPUT, 0, tree.extend(ROOT, prompt))

    rng = random.Random(0)
    for client in map(str, range(FLEX_CLIENTS * flex)):
        after: tuple[str, ...] = ()
        for turn in range(FLEX_REQUESTS_EACH):
            new = request(f"{client}.{turn}", 0.0, rng.randint(500, 3000))
            requests.append(
                new._replace(priority=1, session=client, after=after, service_tier=FLEX_TIER)
            )
            after = (new.id,)
    rng, arrival_s = random.Random(1), 0.0
    while chat and arrival_s < SECONDS:
        requests.append(request(f"chat {len(requests)}", arrival_s, rng.randint(200, 6000)))
        arrival_s += rng.expovariate(CHAT_RATE)
    return Trace("chat and flex", "built-in", requests, tree, time_limit_s=SECONDS)


def _chat_good(summary: Summary) -> float:
    return 100 * (summary["classes"].get(DEFAULT_TIER, summary["all"])["inside_targets"] or 0.0)


def _flex_rate(summary: Summary) -> float:
    return summary["classes"][FLEX_TIER]["requests_per_s"] or 0.0


def flex(runner: Runner, traces: Path) -> Iterator[str]:
    ours = without_and_with_target("adaptive", target_ttft_ms=CHAT_TARGETS.ttft_ms)
    chat, batch, both = (
        Case("", _traffic(*parts), CHAT_TARGETS)
        for parts in ((True, False), (False, True), (True, True))
    )
    chat_alone = max(map(_chat_good, runner.run(chat, ours).values()))
    flex_alone = max(map(_flex_rate, runner.run(batch, [DEFAULTS, *ours]).values()))

    def score(summary: Summary) -> float:
        """Chat comes first: a request a second of flex work is worth one point of its share."""
        return _chat_good(summary) + _flex_rate(summary)

    by_priority = replace(both, arguments={"scheduling_policy": "priority"})
    runs = runner.search(by_priority, FOR_PRIORITY, score)
    winner = max(runs, key=lambda setting: score(runs[setting]))
    together = {"stock defaults, by priority": runs[DEFAULTS]}
    if runner.tunes_stock:
        together[f"best stock by priority: {winner.name}"] = runs[winner]
    together |= {setting.name: run for setting, run in runner.run(both, ours).items()}
    rows = [["Each on a server of its own", number(chat_alone), number(flex_alone), "100"]]
    for name, run in together.items():
        figures = (_chat_good(run), _flex_rate(run), 100 * _flex_rate(run) / flex_alone)
        rows.append([name, *map(number, figures)])
    header = ["Chat beside flex", "Chat good, %", "Flex requests/s", "% of flex alone"]
    yield format_table(header, rows)


def _good_rate(summary: Summary) -> float:
    return summary["good_requests_per_s"] or 0.0


def overload(runner: Runner, traces: Path) -> Iterator[str]:
    ours = without_and_with_target("adaptive", target_ttft_ms=OVERLOAD_TARGETS.ttft_ms, shed_late=1)
    cases = [
        Case(f"{base.name}, {load} x capacity", at_load(runner, base, load), OVERLOAD_TARGETS)
        for base in headline_cases(traces)
        for load in LOADS
    ]

    def row(case: Case) -> list[str]:
        runs = runner.search(case, FOR_OVERLOAD, _good_rate)
        winner = max(runs, key=lambda setting: _good_rate(runs[setting]))
        cells = (
            f"{_good_rate(run):.2f}, {run['all']['accepted_inside_targets'] or 0:.0%}"
            for run in (runs[DEFAULTS], runs[winner], *runner.run(case, ours).values())
        )
        return [case.name, *cells, winner.name]

    header = ["Good/s, good of the accepted", "stock defaults", "best stock"]
    header += [f"{setting.name}, SHED_LATE=1" for setting in ours]
    yield runner.table([*header, "Best stock's setting"], runner.each(row, cases))
