"""The modelled clock of one engine, shared by the simulator, the tests and the benchmarks.

It follows vLLM's `step_with_batch_queue`. The engine's thread schedules a step and launches
it; the device runs steps in order; the thread collects the oldest only when its queue is full
or it has nothing to launch. So a slow launch delays the output of the step before it.
"""

from collections import deque
from collections.abc import Sequence
from copy import copy
from operator import add
from typing import TYPE_CHECKING, Any

from patcher.sim.cost import CostModel
from patcher.sim.effects import Effects

if TYPE_CHECKING:
    from patcher.engine.core import Batch


class Clock:
    def __init__(self, cost: CostModel, effects: Effects | None = None) -> None:
        self.cost = cost
        self.effects = effects or Effects()
        self.now = 0.0  # on the engine's thread
        self._ends: deque[float] = deque()  # of the steps in flight

    def attach(self, scheduler: Any) -> None:
        """Has the scheduler's policy, if it reads a clock, read this one."""
        if guard := getattr(scheduler, "prefill_guard", None):
            guard.clock = guard.wall_clock = lambda: self.now

    def launch(self, ranks: Sequence["Batch"]) -> tuple[float, float]:
        """Starts a step, as long as its slowest rank's. Returns its start and its duration."""
        start = max(self.now, self._ends[-1]) if self._ends else self.now
        for batch in ranks:
            if batch.link:
                start = batch.link.before_step(batch.output, start)
        duration = max(map(self._seconds, ranks))
        for batch in ranks:
            if batch.link:
                batch.transfers = batch.link.after_step(batch.output, start + duration)
        self._ends.append(start + duration)
        if any(map(self._launches_slowly, ranks)):
            self.now = min(self.now + self.effects.launch_ms / 1e3, start + duration)
        return start, duration

    @property
    def output_due(self) -> float:
        """When the thread can collect the oldest step in flight."""
        return max(self.now, self._ends[0])

    def collect(self) -> None:
        self.now = max(self.now, self._ends.popleft())

    def repeat(self, first: "Batch", most: int, until_s: float) -> list[float]:
        """Launches and collects steps of the same sizes. Returns when each was collected."""
        ends, batch = self._ends, copy(first)
        collected: list[float] = []
        while len(collected) < most and not self._launches_slowly(batch):
            end = max(self.now, ends[-1] if ends else 0.0) + self._seconds(batch)
            if (ends[0] if ends else end) >= until_s:
                break
            ends.append(end)
            self.collect()
            collected.append(self.now)
            batch.context = list(map(add, batch.context, batch.tokens.values()))
        return collected

    def _launches_slowly(self, batch: "Batch") -> bool:
        return bool(self.effects.launch_ms) and batch.total > self.effects.launch_over_tokens

    def _seconds(self, batch: "Batch") -> float:
        if not batch.tokens:
            return 0.0
        seconds = self.cost.step_seconds(batch.tokens.values(), batch.context)
        effects = self.effects
        if batch.total > len(batch.tokens):
            chunks = sum(tokens > 1 for tokens in batch.tokens.values())
            seconds += effects.per_chunk_ms * chunks / 1e3
            seconds += effects.per_image_token_us * batch.image_tokens / 1e6
            seconds = max(seconds, effects.prefill_floor_ms / 1e3)
        return seconds
