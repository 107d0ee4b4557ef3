"""Data-parallel ranks of an MoE model, whose every step lasts as long as the slowest rank's.

After each step the ranks compare notes. Each then learns the step's time as that of the slowest
rank's work, weighs the decodes and prompts of all, and fills any time that another needs anyway.
vLLM's prefill hold gathers the ranks' chunks into the same steps, until a prompt is late.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..adaptive.feature import Feature
from ..adaptive.planner import MAIN, TIME_DECODES_EVERY, Adaptive
from ..adaptive.sampler import UNTIMED, StepSampler
from ..adaptive.size import MARGIN, Limit, Waiters
from ..adaptive.step_time import StepTimeModel, Work
from ..step.batch import PrefillBatch
from ..step.reasons import Growth
from ..step.stats import StepRecord
from ..timeline import TimedStep
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import Decodes
from ..vllm_view.ranks import compares_notes
from ..vllm_view.release import Release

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


class _RoundSampler(StepSampler):
    """Keeps each step back until the ranks have met, and said what the slowest did in it."""

    def __init__(self, model: StepTimeModel, release: Release) -> None:
        super().__init__(model, release.pipeline_stages)
        # This rank's own work in this round.
        self.launched: Work | None = None
        self._scheduled: tuple[TimedStep, float] | None = None
        self._outputs: list[TimedStep] = []
        # After vLLM's dummy steps, which cannot be timed, so many more queue behind them.
        self._queued_behind, self._untimed = release.steps_in_flight - 1, 0

    def on_scheduled(self, step: TimedStep, work: Work | None, target_s: float) -> None:
        self._scheduled, self.launched = (step, target_s), work

    def on_output(self, step: TimedStep) -> None:
        self._outputs.append(step)

    def end_round(self, slowest: Work | None, all_idle: bool) -> None:
        """`slowest` is None for decodes alone that were not measured."""
        if scheduled := self._scheduled:
            super().on_scheduled(scheduled[0], UNTIMED if self._untimed else slowest, scheduled[1])
        for step in self._outputs:
            super().on_output(step)
        self._untimed = max(0, self._untimed - 1) if scheduled or all_idle else self._queued_behind
        self._scheduled, self.launched, self._outputs = None, None, []


class LockStep(Feature):
    def __init__(self, planner: Adaptive) -> None:
        self.notes = Notes()
        self._planner, self._model = planner, planner.model
        self._sampler = planner.sampler = _RoundSampler(planner.model, planner.release)
        # The other ranks need this one's decodes in every step.
        planner.times_decodes_every = 1
        # Hurrying one prompt slows every rank's decodes, so it gets all the time to its deadline.
        planner.aims_at = lambda wait: wait.deadline
        self._limit_s = self._needs_s = 0.0
        self._is_late, self._rounds = False, 0
        self._rows: list[list[float]] = []
        self._summary: Notes | None = None

    @staticmethod
    def is_wanted(planner: Adaptive) -> bool:
        return compares_notes(planner.scheduler.vllm_config)

    def before_plan(self, batch: PrefillBatch) -> None:
        self._is_late = self._planner.pace * self._planner.urgency(batch) >= 1

    def waiters(self, chunk: Chunk, batch: PrefillBatch, waiters: Waiters) -> Waiters:
        """Those of all ranks, beside the slowest decodes, since no step is shorter than theirs."""
        others, own = self._others, waiters.beside
        slowest = max(Work(own), others.work, key=self._model.predict).decodes
        return waiters._replace(
            beside=slowest._replace(requests=own.requests + others.work.decodes.requests),
            decodes=waiters.decodes + others.work.decodes.requests,
            prompts=waiters.prompts + int(others.prompts),
            target_s=min(waiters.target_s, others.target_s),
        )

    def step_limit(self, waiters: Waiters, limit: Limit) -> Limit:
        # Small chunks cost less here: a slower prefill shares more steps with other ranks'.
        if limit.growth is Growth.THROUGHPUT:
            limit = Limit((1 - MARGIN) * waiters.target_s)
        self._limit_s = max(self._limit_s, limit.seconds)
        return limit._replace(seconds=max(limit.seconds, self._others.needs_s))

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        planner, work, prompts = self._planner, self._sampler.launched or _NO_WORK, 0
        if step:
            prompts = len(step.partial) + (0 if step.blocked else len(planner.queue.lanes[MAIN]))
        if not prompts:
            self._needs_s, self._is_late = 0.0, False
        elif work.prefill_tokens:
            self._needs_s = min(self._limit_s, self._model.predict(work))
        target_s = planner.target_s if work.decodes.requests else math.inf
        for feature in planner.features:
            target_s = feature.itl_target_s(target_s)
        self.notes = Notes(prompts, self._needs_s, target_s, self._is_late, work)
        self._limit_s = 0.0

    def compare_notes(self, rows: list[list[float]], all_idle: bool) -> None:
        """`rows` are every rank's numbers, this one's too."""
        self._rounds += 1
        needs_s, slowest = max([row[_NEEDS] for row in rows]), None
        if needs_s == math.inf:
            slowest = UNTIMED
        elif self._sampler.launched and (
            self._rounds % TIME_DECODES_EVERY == 0 or any(row[_PREFILL_TOKENS] for row in rows)
        ):
            slowest = max(map(_work, rows), key=self._model.predict)
        self._sampler.end_round(slowest, all_idle)
        if needs_s == math.inf or any(row[_IS_LATE] for row in rows):
            self._planner.release.lift_prefill_hold()
        rows.remove(self.notes.numbers())
        self.notes, self._rows, self._summary = Notes(), rows, None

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


def _work(row: Sequence[float]) -> Work:
    counts = list(map(int, row[_PREFILL_TOKENS:]))
    return Work(Decodes(*counts[_DECODES:]), *counts[:_DECODES])
