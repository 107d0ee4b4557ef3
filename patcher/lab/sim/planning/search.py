"""The search for one GPU and one policy. A run that fails stops early, so failures are cheap."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from patcher.lab.sim.cost import Machine
from patcher.lab.sim.planning.settings import Setting


@dataclass(frozen=True)
class Replica:
    gpu: str
    gpus: int
    machine: Machine = field(compare=False)  # One rank's.
    fewest: int = field(default=1, compare=False)  # Replicas, by the bounds.
    ranks: int = 1  # Of an MoE model that is served data-parallel.
    fp8: bool = False  # The KV cache is narrower than the user asked for.

    @property
    def tensor_parallel(self) -> int:
        return self.gpus // self.ranks


@dataclass(frozen=True)
class Layout:
    replica: Replica
    count: int
    setting: Setting

    @property
    def gpus(self) -> int:
        return self.count * self.replica.gpus


class Grade(NamedTuple):
    # HOLDS, or something less that rises as a layout comes nearer to holding.
    mark: float
    # The fields of its setting that are not worth changing.
    needless: frozenset[str] = frozenset()


Judge = Callable[[Layout], Awaitable[Grade]]
HOLDS = 2.0
# Once a fleet holds, other knobs are not tried on a smaller one that missed twice too often.
_WITHIN_REACH = 0.5
# A miss this near gets the changes at once, which may spare the runs of larger fleets.
_NEARLY = 0.9


class FleetSearch:
    def __init__(self, replicas: Sequence[Replica], most_gpus: int, judge: Judge) -> None:
        self.best: Layout | None = None
        self._replicas, self._most_gpus, self._judge = replicas, most_gpus, judge
        self._grades: dict[Layout, float] = {}
        self._needless: dict[Layout, frozenset[str]] = {}

    async def run(self, setting: Setting, changes: Sequence[dict[str, Any]]) -> None:
        """Until a fleet holds, tries the smallest next, in ever longer strides for each replica."""
        counts = {each: each.fewest * 5 // 4 for each in self._replicas}
        while counts and not self.best:
            replica = min(counts, key=lambda each: counts[each] * each.gpus)
            count = min(counts[replica], self._most_gpus // replica.gpus)
            if count <= self._too_few(replica, setting):
                del counts[replica]
                continue
            if _NEARLY <= await self._grade(Layout(replica, count, setting)) < HOLDS:
                await self._change(setting, changes)
            counts[replica] = 2 * count - replica.fewest + 1
        if not self.best or self.best.setting == setting:
            await self._shrink(setting)
            await self._change(setting, changes)

    async def undercut(self, rival: Layout) -> None:
        """Seeks only a fleet smaller than the rival, with its setting."""
        self.best, self._most_gpus = rival, rival.gpus - 1
        await self._shrink(rival.setting)

    async def _change(self, setting: Setting, changes: Sequence[dict[str, Any]]) -> None:
        """Tries each change on the fleet that came nearest, of those smaller than the best."""
        for change in changes:
            misses = [
                each
                for each in self._grades
                if each.setting == setting and each.gpus <= self._most_gpus
            ]
            if not misses:
                return
            nearest = max(misses, key=lambda each: (self._grades[each], each.gpus))
            is_hopeless = "knobs" in change and self.best and self._grades[nearest] < _WITHIN_REACH
            if is_hopeless or self._needless[nearest].issuperset(change):
                continue
            changed = replace(nearest, setting=replace(setting, **change))
            if await self._grade(changed) > self._grades[nearest]:
                setting = changed.setting
                if changed == self.best:
                    await self._shrink(setting)

    async def _shrink(self, setting: Setting) -> None:
        """Bisects the replica that holds. One run at the next size down settles most others."""
        for replica in sorted(self._replicas, key=lambda each: not self._holds(each)):
            while (few := self._too_few(replica, setting)) < (
                most := self._most_gpus // replica.gpus
            ):
                count = (few + most + 1) // 2 if self._holds(replica) else most
                await self._grade(Layout(replica, count, setting))

    def _holds(self, replica: Replica) -> bool:
        return self.best is not None and self.best.replica == replica

    def _too_few(self, replica: Replica, setting: Setting) -> int:
        failed = (each for each, grade in self._grades.items() if grade < HOLDS)
        counts = (e.count for e in failed if (e.replica, e.setting) == (replica, setting))
        return max(counts, default=replica.fewest - 1)

    async def _grade(self, layout: Layout) -> float:
        if layout not in self._grades:
            self._grades[layout], self._needless[layout] = await self._judge(layout)
            if self._grades[layout] >= HOLDS:
                self.best, self._most_gpus = layout, layout.gpus - 1
        return self._grades[layout]
