"""A pattern search over one policy's ladders. Its path does not depend on which run ends first."""

import asyncio
from collections.abc import Iterable
from itertools import product

from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.merit import WORST, Merit, trial_merit
from patcher.lab.sim.tuning.space import Family, Position
from patcher.lab.sim.tuning.trials import AS_GIVEN, Conditions, Trials

_STRIDES = (2, 1, 4)


class Climber:
    def __init__(
        self, trials: Trials, family: Family, start: Position, conditions: Conditions = AS_GIVEN
    ) -> None:
        self.family, self.position, self.merit = family, start, WORST
        self.conditions = conditions
        self._tried: set[Candidate] = set()
        self._trials = trials

    @property
    def best(self) -> Candidate:
        return self.family.candidate(self.position)

    def under(self, conditions: Conditions) -> "Climber":
        return Climber(self._trials, self.family, self.position, conditions)

    async def climb(self, runs: int, starts: Iterable[Position] = ()) -> None:
        """From the best of the starts, tries at most `runs` more settings."""
        await self._try([self.position, *starts], None)
        limit, before = len(self._tried) + runs, 0
        while before < len(self._tried) < limit:
            before = len(self._tried)
            for stride, axis in product(_STRIDES, range(len(self.position))):
                while await self._try(self._along(axis, stride), limit - len(self._tried)):
                    pass

    async def simplest(self) -> Candidate:
        """The best, without each knob that gains nothing."""
        position = self.position
        for axis, rung in enumerate(self.family.plain()):
            simpler = (*position[:axis], rung, *position[axis + 1 :])
            own, other = self.family.candidate(simpler), self.family.candidate(position)
            if own.complexity < other.complexity and (await self._run(own)).is_as_good(self.merit):
                position = simpler
        return self.family.candidate(position)

    async def _try(self, positions: Iterable[Position], most: int | None) -> bool:
        """Moves to the best of them if that is an improvement, and says whether it was."""
        fresh = {c: p for p in positions if (c := self.family.candidate(p)) not in self._tried}
        candidates = list(fresh)[:most]
        self._tried.update(candidates)
        merits = await asyncio.gather(*map(self._run, candidates))
        before = self.merit
        for candidate, merit in zip(candidates, merits, strict=True):
            if merit > self.merit:
                self.position, self.merit = fresh[candidate], merit
        return self.merit > before

    async def _run(self, candidate: Candidate) -> Merit:
        return trial_merit(self._trials.problem, await self._trials.run(candidate, self.conditions))

    def _along(self, axis: int, stride: int) -> list[Position]:
        return [self.family.moved(self.position, axis, rungs) for rungs in (stride, -stride)]
