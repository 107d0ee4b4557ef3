"""Runs settings on a case, and searches stock's."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal, TypeVar

from benchmarks.quality.remembered import Remembered
from patcher.lab.report.text import format_table
from patcher.lab.results import Summary, Targets
from patcher.lab.results.summarise import summarise
from patcher.lab.sim.cost import REFERENCE_HYBRID, SMOOTH, Machine
from patcher.lab.sim.job import Job
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Trace

from .settings import DEFAULTS, Setting, Space, stock

# A search goes on along an axis until the score is this much under the best.
_CLEARLY_WORSE = 0.02

SMOOTH_HYBRID = replace(REFERENCE_HYBRID, cost=SMOOTH.cost)

# Which of stock's settings run: a search, the point where it would start, or the defaults alone.
Effort = Literal["search", "start", "defaults"]
Runs = dict[Setting, Summary]
_Item, _Result = TypeVar("_Item"), TypeVar("_Result")


def good(target_ms: float) -> Targets:
    return Targets(ttft_ms=1000, alone_multiple=3, tpot_ms=target_ms)


@dataclass(frozen=True)
class Case:
    name: str
    trace: Trace
    targets: Targets
    machine: Machine = SMOOTH
    arguments: dict[str, object] = field(default_factory=dict)  # For every setting.

    def job(self, setting: Setting) -> Job:
        arguments = dict(setting.arguments, async_scheduling=True) | self.arguments
        return Job(self.trace, self.machine, arguments, setting.patched)


class Runner:
    def __init__(self, simulator: Simulator, effort: Effort = "search") -> None:
        self._effort = effort
        self.tunes_stock = effort != "defaults"
        self._remembered = Remembered(simulator)
        self.read = self._remembered.read
        self._workers = simulator.workers

    def run(self, case: Case, settings: Iterable[Setting]) -> Runs:
        jobs = {setting: case.job(setting) for setting in settings}
        summaries = self._remembered.read(
            jobs.values(),
            lambda run: summarise(run.results, "modelled", case.targets),
            repr(case.targets),
        )
        return dict(zip(jobs, summaries, strict=True))

    def rivals(self, settings: Iterable[Setting]) -> list[Setting]:
        """These settings of stock's, unless only its defaults are to run."""
        return list(settings) if self.tunes_stock else []

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
        """Without the columns on best stock, if none was looked for."""
        kept = [self.tunes_stock or not name.lower().startswith("best stock") for name in header]
        return format_table(
            list(compress(header, kept)), [list(compress(row, kept)) for row in rows]
        )

    def search(self, case: Case, space: Space, score: Callable[[Summary], float]) -> Runs:
        """Stock's defaults and all that was tried, improving one setting at a time."""
        runs = self.run(case, [DEFAULTS])
        if not self.tunes_stock:
            return runs

        def score_at(point: dict[str, Any]) -> float:
            if (setting := stock(**point)) not in runs:
                runs.update(self.run(case, [setting]))
            return score(runs[setting])

        best, before = dict(space.start), None
        score_at(best)
        while self._effort == "search" and best != before:
            before = best
            for axis, values in space.axes.items():
                at = values.index(best[axis])
                for direction in (values[:at][::-1], values[at + 1 :]):
                    for value in direction:
                        most, found = score_at(best), score_at(best | {axis: value})
                        if found > most:
                            best = best | {axis: value}
                        elif found < most - _CLEARLY_WORSE * abs(most):
                            break
        return runs

    def each(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """A search runs one job at a time, so several go side by side."""
        threads = ThreadPoolExecutor(self._workers)
        try:
            return list(threads.map(work, items))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
