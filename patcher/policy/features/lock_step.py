"""Data-parallel ranks of an MoE model, whose every step lasts as long as the slowest rank's.

After each step the ranks compare notes. Each then learns the step's time as that of the slowest
rank's work, weighs the decodes and prompts of all, and fills any time that another needs anyway.
"""

import math
from collections.abc import Collection, Sequence
from copy import copy
from typing import Any, NamedTuple

from ..adaptive.planner import MAIN, Adaptive
from ..adaptive.size import Limit, Waiters
from ..adaptive.step_time import Work
from ..adaptive.timer import LockStepTimer
from ..step.batch import PrefillBatch
from ..step.stats import StepRecord
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import Decodes, measure_decodes
from ..vllm_view.release import Request
from .targets import itl_target_s

_NO_WORK = Work(Decodes())


class Notes(NamedTuple):
    """What a rank says of the step that it has just launched."""

    work: Work = _NO_WORK
    # The prompts that it has left, and how long it would make its next step if it chose alone.
    prompts: float = 0
    needs_s: float = 0.0
    # The tightest among its decodes.
    target_s: float = math.inf

    def numbers(self) -> list[float]:
        return [*self.work.decodes, *self.work[1:], *self[1:]]

    @staticmethod
    def of(numbers: Sequence[Any]) -> "Notes":
        work, rest = len(Decodes._fields), 1 - len(Notes._fields)
        counts = list(map(int, numbers[:rest]))
        return Notes(Work(Decodes(*counts[:work]), *counts[work:]), *numbers[rest:])


# Nothing is known of such a rank's steps, but that they may take the whole budget.
UNDER_STOCK = Notes(needs_s=math.inf)


class InLockStep(Adaptive):
    _timer: LockStepTimer

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._timer = LockStepTimer(self._model, self._stages, self._release.steps_in_flight)
        self.notes = Notes()
        self._needs_s = 0.0
        # The other ranks as one: their slowest decodes, and the count of them all.
        self._others = Notes()

    def compare_notes(self, rows: Sequence[Sequence[float]], all_idle: bool) -> None:
        """`rows` are every rank's numbers, this one's too."""
        others, predict = list(map(Notes.of, rows)), self._model.predict
        slowest = max([notes.work for notes in others], key=predict)
        self._timer.end_round(None if UNDER_STOCK in others else slowest, all_idle)
        others.remove(Notes.of(self.notes.numbers()))
        decodes = [notes.work.decodes for notes in others]
        heaviest = max(decodes, key=lambda each: predict(Work(each)))
        self._others = Notes(
            Work(heaviest._replace(requests=sum([each.requests for each in decodes]))),
            sum([notes.prompts for notes in others]),
            max([notes.needs_s for notes in others]),
            min([notes.target_s for notes in others]),
        )
        self.notes = Notes()

    def on_decodes_alone(self, paused: Collection[Request]) -> None:
        self._decodes_alone = Work(measure_decodes(self._scheduler, paused))

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        super().on_scheduled(output, step)
        work, prompts = self._timer.launched or _NO_WORK, 0
        if step:
            prompts = len(step.partial) + (0 if step.blocked else len(self.queue.lanes[MAIN]))
        needs_s = min(self._needs_s, self._model.predict(work)) if prompts else 0.0
        decoding = (r for r in self._scheduler.running if not r.is_prefill_chunk)
        target_s = min([itl_target_s(r, self.config) for r in decoding], default=math.inf)
        self.notes, self._needs_s = Notes(work, prompts, needs_s, target_s / self._stages), 0.0

    def _size(self, chunk: Chunk, batch: PrefillBatch, work: Work, limits: dict[Any, Limit]) -> int:
        waiting = work.decodes.requests + self._others.work.decodes.requests
        work = work._replace(decodes=work.decodes._replace(requests=waiting))
        return super()._size(chunk, batch, work, limits)

    def _waiters(self, chunk: Chunk, batch: PrefillBatch) -> Waiters:
        own, others = super()._waiters(chunk, batch), self._others
        return own._replace(
            decodes=own.decodes + others.work.decodes.requests,
            prompts=own.prompts + int(others.prompts),
            target_s=min(own.target_s, others.target_s),
        )

    def _limit(self, chunk: Chunk, batch: PrefillBatch, waiters: Waiters) -> Limit:
        """As if beside the slowest decodes, since no step is shorter than theirs."""
        beside, predict = copy(batch), self._model.predict
        beside.decodes = max(Work(batch.decodes), self._others.work, key=predict).decodes
        limit = super()._limit(chunk, beside, waiters)
        self._needs_s = max(self._needs_s, limit.seconds)
        return limit._replace(seconds=max(limit.seconds, self._others.needs_s))
