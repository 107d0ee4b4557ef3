"""A pattern search over one policy's ladders. Its path does not depend on which run ends first."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import combinations, product

from patcher.sim.tuning.candidate import Candidate
from patcher.sim.tuning.merit import WORST, trial_merit
from patcher.sim.tuning.space import Family, Position
from patcher.sim.tuning.trials import AS_GIVEN, Conditions, Trials

_STRIDES = (2, 1, 4)


class Climber:
    def __init__(
        self, trials: Trials, family: Family, start: Position, conditions: Conditions = AS_GIVEN
    ) -> None:
        self.family, self.position, self.merit = family, start, WORST
        self.conditions = conditions
        self.tried: set[Candidate] = set()
        self._trials = trials

    @property
    def best(self) -> Candidate:
        return self.family.candidate(self.position)

    def under(self, conditions: Conditions) -> "Climber":
        return Climber(self._trials, self.family, self.position, conditions)

    async def climb(self, runs: int) -> None:
        """Tries at most `runs` more settings. It may be called again."""
        limit = len(self.tried) + runs
        await self._try([self.position], limit)
        while len(self.tried) < limit:
            before = len(self.tried)
            for stride, axis in product(_STRIDES, range(len(self.position))):
                while await self._try(self._along(axis, stride), limit):
                    pass
            if len(self.tried) == before:
                # No single knob helps, but two at once may follow a ridge.
                await self._try(self._diagonals(), limit)
            if len(self.tried) == before:
                return

    async def _try(self, positions: Iterable[Position], limit: int) -> bool:
        """Moves to the best of them if that is an improvement, and says whether it was."""
        fresh = {c: p for p in positions if (c := self.family.candidate(p)) not in self.tried}
        candidates = list(fresh)[: limit - len(self.tried)]
        self.tried.update(candidates)
        trials = await asyncio.gather(*(self._trials.run(c, self.conditions) for c in candidates))
        before = self.merit
        for candidate, trial in zip(candidates, trials, strict=True):
            if (merit := trial_merit(self._trials.problem, trial)) > self.merit:
                self.position, self.merit = fresh[candidate], merit
        return self.merit > before

    def _along(self, axis: int, stride: int) -> list[Position]:
        return [self.family.moved(self.position, axis, rungs) for rungs in (stride, -stride)]

    def _diagonals(self) -> Iterator[Position]:
        for first, second in combinations(range(len(self.position)), 2):
            for halfway, rungs in product(self._along(first, 1), (1, -1)):
                yield self.family.moved(halfway, second, rungs)
