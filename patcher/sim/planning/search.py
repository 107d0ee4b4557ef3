"""The search for one GPU and one policy. A run that fails stops early, so failures are cheap."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from patcher.sim.cost import Machine
from patcher.sim.planning.settings import Setting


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


# Gives HOLDS, or something less that rises as a layout comes nearer to holding.
Judge = Callable[[Layout], Awaitable[float]]
HOLDS = 2.0
# Once a fleet holds, other knobs are not tried on a smaller one that failed before half-way.
_WITHIN_REACH = 0.5


class FleetSearch:
    def __init__(self, replicas: Sequence[Replica], most_gpus: int, judge: Judge) -> None:
        self.best: Layout | None = None
        self._replicas, self._most_gpus, self._judge = replicas, most_gpus, judge
        self._grades: dict[Layout, float] = {}

    async def run(self, setting: Setting, changes: Sequence[dict[str, Any]]) -> None:
        """Shrinks the fleet, then tries each change on the smaller fleet that came nearest."""
        await self._shrink(setting)
        for change in changes:
            misses = [
                each
                for each in self._grades
                if each.setting == setting and each.gpus <= self._most_gpus
            ]
            if not misses:
                return
            nearest = max(misses, key=lambda each: (self._grades[each], each.gpus))
            if "knobs" in change and self.best and self._grades[nearest] < _WITHIN_REACH:
                continue
            changed = replace(nearest, setting=replace(setting, **change))
            if await self._grade(changed) > self._grades[nearest]:
                setting = changed.setting
                if changed == self.best:
                    await self._shrink(setting)

    async def undercut(self, rival: Layout) -> None:
        """Seeks only a fleet smaller than the rival, with its setting."""
        self.best, self._most_gpus = rival, rival.gpus - 1
        await self._shrink(rival.setting)

    async def _shrink(self, setting: Setting) -> None:
        for replica in self._replicas:
            too_few = replica.fewest - 1
            # Beside a fleet that holds, one run at the next size down settles most replicas.
            count = self._most_gpus if self.best else replica.fewest * 5 // 4
            while too_few < (most := self._most_gpus // replica.gpus):
                count = min(count, most)
                if await self._grade(Layout(replica, count, setting)) < HOLDS:
                    too_few = count
                most = self._most_gpus // replica.gpus
                count = (too_few + most + 1) // 2 if self.best else 2 * count - replica.fewest + 1

    async def _grade(self, layout: Layout) -> float:
        if layout not in self._grades:
            self._grades[layout] = await self._judge(layout)
            if self._grades[layout] >= HOLDS:
                self.best, self._most_gpus = layout, layout.gpus - 1
        return self._grades[layout]
