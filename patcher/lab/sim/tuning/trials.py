"""Every simulation of a search, each run once. A stopped search is judged from these."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, inf
from statistics import fmean
from typing import NamedTuple

from patcher.errors import UserError
from patcher.lab.results import RequestResult, Summary, Targets
from patcher.lab.results.summarise import summarise
from patcher.lab.results.summary import DEFAULT_SHORT_TOKENS
from patcher.lab.results.targets import targets_of
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.job import Job, job_for
from patcher.lab.sim.routing import DEFAULT_ROUTING
from patcher.lab.sim.simulator import Simulator
from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.workload import Trace
from patcher.lab.workload.reuse import find_reuse
from patcher.rewrite.releases import TESTED_RELEASES

LOAD_STEPS_PER_DOUBLING = 16
_WORTH_CACHING = 0.05  # Of the prompts' tokens.


class Conditions(NamedTuple):
    load: int = 0  # In steps from the trace's own request rate.
    slowdown: float = 1.0  # Of the cost model.

    @property
    def rate_multiple(self) -> float:
        return float(2 ** (self.load / LOAD_STEPS_PER_DOUBLING))


AS_GIVEN = Conditions()


@dataclass(frozen=True)
class Problem:
    trace: Trace
    machine: Machine
    targets: Targets
    objective: str  # One of merit.OBJECTIVES.
    share: float  # Of the requests, which must be inside the targets.
    engine_options: Mapping[str, object]
    short_tokens: int = DEFAULT_SHORT_TOKENS
    host_memory_gib: float | None = None  # The most that each replica's host tier may take.
    replicas: int = 1
    routing: str = DEFAULT_ROUTING
    ranks: int = 1  # Of each replica, for an MoE model that is served data-parallel.
    vllm: str = TESTED_RELEASES[-1]

    @cached_property
    def shares_prefixes(self) -> bool:
        total = sum(request.prompt_tokens for request in self.trace.requests)
        return sum(find_reuse(self.trace).reusable_tokens) >= _WORTH_CACHING * total

    def job(self, candidate: Candidate, conditions: Conditions = AS_GIVEN) -> Job:
        machine = replace(self.machine, cost=self.machine.cost.scaled(conditions.slowdown))
        trace = self.trace.scale_time(1 / conditions.rate_multiple)
        job = job_for(trace, machine, candidate.settings, **self.engine_options, **candidate.flags)
        return replace(
            job, replicas=self.replicas, routing=self.routing, lock_step_ranks=self.ranks
        )


@dataclass(frozen=True)
class Trial:
    summary: Summary
    # Rises as latencies fall. It guides the search where a share is flat, at 0 or 100%.
    headroom: float
    # What the limits must be multiplied by to hold the share. Infinite if failures forbid it.
    stretch: float


class Trials:
    def __init__(
        self, problem: Problem, simulator: Simulator, progress: Callable[[], object] = lambda: None
    ) -> None:
        self.problem = problem
        self.finished: dict[Candidate, dict[Conditions, Trial]] = defaultdict(dict)
        self.refused: dict[Candidate, str] = {}
        self.simulations = 0
        self._simulator, self._progress = simulator, progress
        self._started: dict[tuple[Candidate, Conditions], asyncio.Task[Trial | None]] = {}

    async def run(self, candidate: Candidate, conditions: Conditions = AS_GIVEN) -> Trial | None:
        """None if vLLM does not start with the setting, or crashes on it."""
        if (key := (candidate, conditions)) not in self._started:
            self._started[key] = asyncio.create_task(self._record(*key))
        return await self._started[key]

    async def simulate(
        self, candidate: Candidate, conditions: Conditions = AS_GIVEN
    ) -> list[RequestResult]:
        """Always runs: the requests of every trial would not fit in memory."""
        job = self.problem.job(candidate, conditions)
        run = await asyncio.wrap_future(self._simulator.submit(job))
        self.simulations += 1
        self._progress()
        return run.results

    async def _record(self, candidate: Candidate, conditions: Conditions) -> Trial | None:
        try:
            results = await self.simulate(candidate, conditions)
        except UserError as error:
            self.refused[candidate] = str(error)
            return None
        problem = self.problem
        judged = (own.stretch(r) for r in results if (own := targets_of(r, problem.targets)))
        stretches = sorted(judged) or [inf]
        needed = max(1, ceil(round(problem.share * len(stretches), 9)))
        trial = self.finished[candidate][conditions] = Trial(
            summarise(results, "modelled", problem.targets, problem.short_tokens),
            headroom=fmean(1 / (1 + stretch) for stretch in stretches),
            stretch=stretches[needed - 1],
        )
        return trial
