"""Teaches the model the steps' times.

Under async scheduling the engine collects a step's output only after it has launched the next,
and launching a large step can take long. The gap between two outputs is a step's time only if
both were equally late. Other gaps are added up until their errors cancel.
"""

from collections import defaultdict
from typing import NamedTuple

from ..step.in_flight import InFlight
from ..vllm_view.decodes import Decodes
from .step_time import SAME, StepTimeModel, Work

_MOST_STEPS_IN_A_SUM = 16
# Launches count as equally slow if the smaller has this share of the larger's prefill tokens.
_ALIKE = 0.75
# For a step whose time says nothing of any work that is known.
UNTIMED = Work(Decodes())


class _Delay(NamedTuple):
    """What may have held an output up: the launch of the step after it."""

    prefill_tokens: int = 0
    # That launch had no CUDA graph, and the output came as soon as it could have ended.
    is_whole_launch: bool = False

    def is_like(self, other: "_Delay") -> bool:
        fewer, more = sorted((self.prefill_tokens, other.prefill_tokens))
        return fewer >= _ALIKE * more and self.is_whole_launch == other.is_whole_launch


class _Started(NamedTuple):
    step: object
    scheduled: float
    work: Work | None
    target_s: float


class StepTimer:
    def __init__(self, model: StepTimeModel, stages: int) -> None:
        self.totals: defaultdict[str, float] = defaultdict(float)
        self._model = model
        self._stages = stages
        # Each step's work and target.
        self._in_flight = InFlight[tuple[Work | None, float]]()
        # Of the last output, and of the one before the sum's first.
        self._last_delay = self._first_delay = _Delay()
        self._last_gap_s = 0.0
        self._summed: list[Work] = []
        self._summed_seconds = 0.0

    def start(self, step: object, work: Work | None, target_s: float, now: float) -> None:
        """`work` is None for decodes alone that were not measured."""
        self._in_flight.start(step, (work, target_s), now)

    def finish(self, step: object, now: float) -> None:
        in_flight, last_done = self._in_flight, self._in_flight.last_done
        if not (timed := in_flight.finish(step, now)):
            return
        (work, target_s), scheduled, seconds = timed
        seconds = min(seconds, (now - scheduled) / self._stages)
        launched = (in_flight.steps[-1][2][0] if in_flight.steps else None) or UNTIMED
        model, was_queued = self._model, scheduled <= last_done
        next_is_beyond = model.is_beyond_graphs(launched)
        is_whole_launch = next_is_beyond and seconds <= SAME * model.launch.measured_s
        before = self._last_delay if was_queued else _Delay()
        after = self._last_delay = _Delay(launched.prefill_tokens, is_whole_launch)
        earlier_s, self._last_gap_s = self._last_gap_s if was_queued else 0.0, seconds
        if work is None and launched.prefill_tokens:
            work = Work(launched.decodes)
        if work is UNTIMED:
            self._summed = []
            return
        if work is None:
            return
        if work.decodes.requests and seconds > SAME * target_s:
            self.totals["steps_over_target"] += 1
        if model.launch.is_due and model.is_beyond_graphs(work):
            # Unless the next launch is as slow, this one's may have fallen to the step before.
            model.measure_launch(work, seconds if next_is_beyond else max(seconds, earlier_s))
        if before.is_like(after):
            self._learn([work], seconds)
            return
        if not self._summed or len(self._summed) == _MOST_STEPS_IN_A_SUM:
            self._summed, self._summed_seconds, self._first_delay = [], 0.0, before
        self._summed.append(work)
        self._summed_seconds += seconds
        if self._first_delay.is_like(after):
            self._learn(self._summed, self._summed_seconds)
            self._summed = []

    def _learn(self, steps: list[Work], seconds: float) -> None:
        if seconds > 0 and any(work.tokens for work in steps):
            predicted = self._model.learn(steps, seconds)
            self.totals["timed_steps"] += len(steps)
            self.totals["predicted_step_seconds"] += predicted
            self.totals["actual_step_seconds"] += seconds
            self.totals["step_error_seconds"] += abs(predicted - seconds)


class LockStepTimer(StepTimer):
    """For a rank that waits for others, and hears only after a step what the slowest did in it."""

    def __init__(self, model: StepTimeModel, stages: int, steps_in_flight: int) -> None:
        super().__init__(model, stages)
        self._started: _Started | None = None
        self._outputs: list[tuple[object, float]] = []
        # A step queues behind so many others, which this rank cannot time if they were dummies.
        self._ahead, self._untimed = steps_in_flight - 1, 0

    @property
    def launched(self) -> Work | None:
        """This rank's own work in this round."""
        return self._started.work if self._started else None

    def start(self, step: object, work: Work | None, target_s: float, now: float) -> None:
        self._started = _Started(step, now, work, target_s)

    def finish(self, step: object, now: float) -> None:
        self._outputs.append((step, now))

    def end_round(self, slowest: Work | None, all_idle: bool) -> None:
        """`slowest` is None for decodes alone that were not measured."""
        if started := self._started:
            work = UNTIMED if self._untimed else slowest
            super().start(started.step, work, started.target_s, started.scheduled)
        for output in self._outputs:
            super().finish(*output)
        self._untimed = max(0, self._untimed - 1) if started or all_idle else self._ahead
        self._started, self._outputs = None, []
