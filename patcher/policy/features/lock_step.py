"""Data-parallel ranks of an MoE model, whose every step lasts as long as the slowest rank's.

After each step the ranks compare notes. Each then learns the step's time as that of the slowest
rank's work, weighs the decodes and prompts of all, and fills any time that another needs anyway.
vLLM's prefill hold gathers the ranks' chunks into the same steps, until a prompt is late.
"""

import math
from collections.abc import Collection, Sequence
from copy import copy
from typing import Any, NamedTuple

from ..adaptive.planner import MAIN, Adaptive
from ..adaptive.size import MARGIN, Limit, Waiters
from ..adaptive.step_time import Work
from ..adaptive.timer import UNTIMED, LockStepTimer
from ..step.admission import Admission
from ..step.batch import PrefillBatch
from ..step.reasons import Growth
from ..step.stats import StepRecord
from ..targets import itl_target_s
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import Decodes, measure_decodes
from ..vllm_view.release import Request
from ..vllm_view.state import state_of
from .full import FullAdaptive

# Steps in which no rank prefills are most steps, and say little that is new.
_TIME_DECODES_EVERY = 8
_NO_WORK = Work(Decodes())


class Notes(NamedTuple):
    """What a rank says of the step that it has just launched."""

    # The prompts that it has left, and how long it would make its next step if it chose alone.
    prompts: float = 0
    needs_s: float = 0.0
    # The tightest among its decodes.
    target_s: float = math.inf
    is_late: float = False
    work: Work = _NO_WORK

    def numbers(self) -> list[float]:
        return [*self[:-1], *self.work[1:], *self.work.decodes]


# Where those are in `numbers`. Each rank reads every other's, so it takes only what it needs.
_PROMPTS, _NEEDS, _TARGET, _IS_LATE, _PREFILL_TOKENS = range(5)
_DECODES = -len(Decodes._fields)
# Nothing is known of such a rank's steps, but that they may take the whole budget.
UNDER_STOCK = Notes(needs_s=math.inf)


class _Unhurried(Adaptive):
    def _time_left_s(self, request: Request, work_s: float) -> float:
        """All of the time to the deadline, as hurrying one prompt slows every rank's decodes."""
        return state_of(request).wait.deadline - self.now


class InLockStep(FullAdaptive, _Unhurried):
    _timer: LockStepTimer

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._timer = LockStepTimer(self._model, self._stages, self._release.steps_in_flight)
        self.notes = Notes()
        self._limit_s = self._needs_s = 0.0
        self._is_late, self._rounds = False, 0
        self._rows: list[list[float]] = []
        self._summary: Notes | None = None

    def compare_notes(self, rows: list[list[float]], all_idle: bool) -> None:
        """`rows` are every rank's numbers, this one's too."""
        self._rounds += 1
        needs_s, slowest = max([row[_NEEDS] for row in rows]), None
        if needs_s == math.inf:
            slowest = UNTIMED
        elif self._timer.launched and (
            self._rounds % _TIME_DECODES_EVERY == 0 or any(row[_PREFILL_TOKENS] for row in rows)
        ):
            slowest = max(map(_work, rows), key=self._model.predict)
        self._timer.end_round(slowest, all_idle)
        if needs_s == math.inf or any(row[_IS_LATE] for row in rows):
            self._release.lift_prefill_hold()
        rows.remove(self.notes.numbers())
        self.notes, self._rows, self._summary = Notes(), rows, None

    def plan(self, batch: PrefillBatch, admission: Admission) -> None:
        # At the pace of its present steps, so that a hold does not make them grow.
        pace = self._full_step_s / self._full_step_work_s if self._full_step_work_s else 1.0
        self._is_late = pace * self._urgency(batch) >= 1
        super().plan(batch, admission)

    def on_decodes_alone(self, paused: Collection[Request]) -> None:
        self._decodes_alone = Work(measure_decodes(self._scheduler, paused))

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        super().on_scheduled(output, step)
        work, prompts = self._timer.launched or _NO_WORK, 0
        if step:
            prompts = len(step.partial) + (0 if step.blocked else len(self.queue.lanes[MAIN]))
        if not prompts:
            self._needs_s, self._is_late = 0.0, False
        elif work.prefill_tokens:
            self._needs_s = min(self._limit_s, self._model.predict(work))
        target_s = self._target_s if work.decodes.requests else math.inf
        if self._unusual:
            decoding = (r for r in self._scheduler.running if not r.is_prefill_chunk)
            targets = [itl_target_s(request, self.config) for request in decoding]
            target_s = min(targets, default=math.inf) / self._stages
        self.notes = Notes(prompts, self._needs_s, target_s, self._is_late, work)
        self._limit_s = 0.0

    @property
    def _others(self) -> Notes:
        """The other ranks as one: their slowest decodes, with the count of them all."""
        if not self._summary and (rows := self._rows):
            decodes = [_work(row).decodes for row in rows]
            slowest = max(decodes, key=lambda each: self._model.predict(Work(each)))
            self._summary = Notes(
                sum([row[_PROMPTS] for row in rows]),
                max([row[_NEEDS] for row in rows]),
                min([row[_TARGET] for row in rows]),
                work=Work(slowest._replace(requests=sum([each.requests for each in decodes]))),
            )
        return self._summary or Notes()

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
        beside, others = copy(batch), self._others
        beside.decodes = max(Work(batch.decodes), others.work, key=self._model.predict).decodes
        limit = super()._limit(chunk, beside, waiters)
        if limit.growth is Growth.THROUGHPUT:  # a slower prefill shares more steps with others'
            limit = Limit((1 - MARGIN) * waiters.target_s)
        self._limit_s = max(self._limit_s, limit.seconds)
        return limit._replace(seconds=max(limit.seconds, others.needs_s))


def _work(row: Sequence[float]) -> Work:
    counts = list(map(int, row[_PREFILL_TOKENS:]))
    return Work(Decodes(*counts[_DECODES:]), *counts[:_DECODES])
