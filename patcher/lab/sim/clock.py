"""The modelled clock of one engine, shared by the simulator, the tests and the benchmarks.

It follows vLLM's `step_with_batch_queue`. The engine's thread schedules a step and launches
it; the device runs steps in order; the thread collects the oldest only when its queue is full
or it has nothing to launch. So a slow launch delays the output of the step before it, and no
step ends before its own launch does.
"""

from collections import deque
from collections.abc import Sequence
from copy import copy
from math import ceil, exp
from operator import add
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from patcher.lab.sim.cost import CostModel
from patcher.lab.sim.effects import Effects
from patcher.policy.vllm_view.graphs import Graphs

if TYPE_CHECKING:
    from patcher.lab.engine.core import Batch

_SMALL_TILE, _MOST_IN_SMALL_TILES = 8, 64  # tokens


class _Step(NamedTuple):
    start: float
    end: float
    launched: float
    thread_is_free: float


class Clock:
    def __init__(self, cost: CostModel, effects: Effects | None = None) -> None:
        self.cost = cost
        self.effects = effects or Effects()
        self.graphs = Graphs()
        self.now = 0.0  # on the engine's thread
        self._ends: deque[float] = deque()  # of the steps in flight
        self._launched = 0.0  # when the last launch ended
        self._compiled: set[str] = set()
        self._random, self._luck = Random(0), 0.0  # of the next step, in standard deviations

    def attach(self, scheduler: Any) -> None:
        """Takes the scheduler's graphs, and has its policy, if it reads a clock, read this one."""
        self.graphs = Graphs.of(scheduler.vllm_config)
        if guard := getattr(scheduler, "prefill_guard", None):
            guard.clock = guard.wall_clock = lambda: self.now

    def launch(self, ranks: Sequence["Batch"]) -> tuple[float, float]:
        """Starts a step, as long as its slowest rank's. Returns its start and its duration."""
        if self.effects.scheduler_cpu:
            self.now += self.effects.scheduler_cpu * max(batch.scheduling_s for batch in ranks)
        start = self._device_is_free
        for batch in ranks:
            if batch.link:
                start = batch.link.before_step(batch.output, start)
        step = self._step(ranks, start)
        for batch in ranks:
            if batch.link:
                batch.transfers = batch.link.after_step(batch.output, step.end)
        self._begin(step)
        return start, step.end - start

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
        while len(collected) < most and not self.effects.scheduler_cpu:
            step = self._step([batch], self._device_is_free)
            if max(ends[0] if ends else step.end, step.thread_is_free) >= until_s:
                break
            self._begin(step)
            self.collect()
            collected.append(self.now)
            batch.context = list(map(add, batch.context, batch.tokens.values()))
        return collected

    @property
    def _device_is_free(self) -> float:
        return max(self.now, self._ends[-1]) if self._ends else self.now

    def _step(self, ranks: Sequence["Batch"], start: float) -> _Step:
        effects, largest = self.effects, max(ranks, key=lambda batch: batch.total)
        launched = max(self.now, self._launched) + self._launch_seconds(largest)
        end = max(start + max(map(self._device_seconds, ranks)), launched)
        thread_is_free = self.now if effects.has_workers else launched
        if effects.blocking_ms and largest.total > effects.blocking_over_tokens:
            thread_is_free = min(thread_is_free + effects.blocking_ms / 1e3, end)
        return _Step(start, end, launched, thread_is_free)

    def _begin(self, step: _Step) -> None:
        self._ends.append(step.end)
        self._launched, self.now = step.launched, step.thread_is_free
        if self.effects.noise:
            self._luck = self._random.gauss()

    def _launch_seconds(self, batch: "Batch") -> float:
        if not batch.tokens:
            return 0.0
        effects, has_prefill = self.effects, batch.total > len(batch.tokens)
        if self.graphs.cover(batch.total, has_prefill):
            ms = effects.graph_launch_ms if has_prefill else effects.decode_launch_ms
            kernels = {"any"}
        else:
            ms, kernels = self.cost.launch_ms, {"any", "without a graph"}
        compile_s = effects.compile_s * len(kernels - self._compiled)
        self._compiled |= kernels
        return ms / 1e3 + compile_s

    def _device_seconds(self, batch: "Batch") -> float:
        if not batch.tokens:
            return 0.0
        effects, padded = self.effects, self.graphs.round_up(batch.total)
        if effects.tile_tokens:
            tile = effects.tile_tokens if padded > _MOST_IN_SMALL_TILES else _SMALL_TILE
            padded = ceil(padded / tile) * tile
        seconds = self.cost.step_seconds(batch.tokens.values(), batch.context, padded)
        seconds *= exp(effects.noise * self._luck)
        if batch.total > len(batch.tokens):
            chunks = sum(tokens > 1 for tokens in batch.tokens.values())
            seconds += effects.per_chunk_ms * chunks / 1e3
            seconds += effects.per_image_token_us * batch.image_tokens / 1e6
            seconds = max(seconds, effects.prefill_floor_ms / 1e3)
        return seconds
