"""The search's stages: seed every policy, climb, then test the finalists against model error."""

import asyncio
from collections.abc import Iterable
from math import log2

from patcher.errors import UserError
from patcher.lab.sim.tuning.candidate import STOCK_DEFAULTS, Candidate
from patcher.lab.sim.tuning.choice import SLOWDOWNS, SURVIVES_WITHIN, ranked
from patcher.lab.sim.tuning.climber import Climber
from patcher.lab.sim.tuning.merit import held_load, merit
from patcher.lab.sim.tuning.rate import MOST_LOAD, find_highest_load, raise_rate
from patcher.lab.sim.tuning.space import families
from patcher.lab.sim.tuning.trials import AS_GIVEN, LOAD_STEPS_PER_DOUBLING, Conditions, Trials
from patcher.serve.knobs.table import BUDGET, KV_OFFLOAD


class Search:
    def __init__(self, trials: Trials, current: Candidate | None) -> None:
        self.trials, self.current = trials, current
        self.finalists: list[Candidate] = []  # Empty until all have run under every cost model.
        self._by_rate = trials.problem.objective == "rate"

    def proposable(self) -> list[Candidate]:
        """What has run as given, best first."""
        finished = self.trials.finished
        ran = (c for c in list(finished) if AS_GIVEN in finished[c] and self._may_propose(c))
        return ranked(self.trials, ran)

    async def run(self, runs: int) -> None:
        trials = self.trials
        space = families(trials.problem, self.current.settings if self.current else None)
        climbers = [Climber(trials, family, family.seeds()[0]) for family in space]
        # The same effort for each policy, so that none wins by being searched harder.
        each = max(0, runs - sum(len(family.seeds()) for family in space)) // len(space)
        # The baselines are queued first, so that even an early Ctrl-C has them to compare with.
        await asyncio.gather(
            self._run_baselines(), *(c.climb(each, c.family.seeds()) for c in climbers)
        )
        if self._by_rate:
            climbers = await asyncio.gather(*(raise_rate(trials, c, each) for c in climbers))
        best = [climber.best for climber in climbers]
        least = (1 - SURVIVES_WITHIN) * max(merit(trials, c).value for c in best)
        close = (c for c in climbers if merit(trials, c.best).value >= least)
        await self._test_finalists([*best, *await asyncio.gather(*(c.simplest() for c in close))])

    async def _run_baselines(self) -> None:
        baselines = [STOCK_DEFAULTS]
        if self.current:
            values = {k: s.value for k, s in self.current.settings.by_knob.items()}
            baselines += [self.current, Candidate.explicit(values, self.current.flags)]
        stock, *_ = await asyncio.gather(*map(self.trials.run, baselines))
        if stock is None:
            raise UserError(self.trials.refused[STOCK_DEFAULTS])
        if stock.summary["failed"] == stock.summary["requests"]:
            raise UserError(f"no request completes: {next(iter(stock.summary['errors']))}")

    async def _test_finalists(self, climbed: Iterable[Candidate]) -> None:
        baselines = [STOCK_DEFAULTS, *filter(None, [self.current])]
        ran = self.proposable()
        for_a_profile = [each for each in ran if not each.flags][:1]
        tested = list(dict.fromkeys([*ran[:1], *for_a_profile, *climbed, *baselines]))
        await asyncio.gather(*(self._test(each) for each in tested))
        self.finalists = [each for each in self.proposable() if each in tested]

    async def _test(self, candidate: Candidate) -> None:
        if await self.trials.run(candidate) is None:
            return
        if not self._by_rate:
            await asyncio.gather(*(self.trials.run(candidate, Conditions(0, s)) for s in SLOWDOWNS))
            return
        known = held_load(self.trials, candidate)
        await find_highest_load(self.trials, candidate, 1.0, known or 0, 1 if known else 16)
        guesses = {s: self._load_under(candidate, s) for s in SLOWDOWNS[1:]}
        await asyncio.gather(
            *(find_highest_load(self.trials, candidate, s, load, 2) for s, load in guesses.items())
        )

    def _load_under(self, candidate: Candidate, slowdown: float) -> int:
        """Where a setting's limit is likely to be on a slower or faster machine."""
        load = held_load(self.trials, candidate)
        shift = round(LOAD_STEPS_PER_DOUBLING * log2(slowdown))
        return -MOST_LOAD if load is None else min(max(load - shift, -MOST_LOAD), MOST_LOAD)

    def _may_propose(self, candidate: Candidate) -> bool:
        settings, shape = candidate.settings, self.trials.problem.machine.shape
        most_gib, tier = self.trials.problem.host_memory_gib, settings.value(KV_OFFLOAD)
        own_tier = self.current.settings.value(KV_OFFLOAD) if self.current else None
        return (
            candidate not in self.trials.refused
            and all(setting.explicit for setting in settings.by_knob.values())
            and (tier == own_tier if most_gib is None else float(tier or 0) <= most_gib)
            and not (shape.hybrid and int(settings.value(BUDGET) or 0) % shape.block_size)
        )
