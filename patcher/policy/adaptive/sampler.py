"""Turns timed steps into samples that the model can learn from.

Under async scheduling the engine collects a step's output only after it has launched the next
step, and a large launch takes long. So each output is late by the next step's launch. The gap
between two outputs is a step's true time only if both were equally late. Other gaps are added up
until an output is as late as the first one was, and that sum is the sample.
"""

from collections import defaultdict
from typing import NamedTuple

from ..timeline import TimedStep
from ..vllm_view.decodes import Decodes
from .step_time import SAME, StepTimeModel, Work

# A longer sum says too little about each of its steps, and is dropped.
_MOST_STEPS_IN_A_SUM = 16
# Two launches count as equally slow if the smaller has this share of the other's prefill tokens.
_ALIKE = 0.75
# Stands for the work of a step whose time must not be learned from.
UNTIMED = Work(Decodes())


class _Delay(NamedTuple):
    """What made an output late: the launch of the step after it."""

    prefill_tokens: int = 0
    # That launch had no CUDA graph, and the output came as soon as the launch could have ended.
    is_whole_launch: bool = False

    def is_like(self, other: "_Delay") -> bool:
        fewer, more = sorted((self.prefill_tokens, other.prefill_tokens))
        return fewer >= _ALIKE * more and self.is_whole_launch == other.is_whole_launch


class StepSampler:
    def __init__(self, model: StepTimeModel, stages: int) -> None:
        self.totals: defaultdict[str, float] = defaultdict(float)
        self._model = model
        self._stages = stages
        # Of the last output, and of the one before the sum's first step.
        self._last_delay = self._first_delay = _Delay()
        self._last_gap_s = 0.0
        self._summed: list[Work] = []
        self._summed_seconds = 0.0

    def on_scheduled(self, step: TimedStep, work: Work | None, target_s: float) -> None:
        """`work` is None for decodes alone that were not measured."""
        step.notes[self] = work, target_s

    def on_output(self, step: TimedStep) -> None:
        if self not in step.notes:  # It was scheduled before this policy took over.
            return
        (work, target_s), model = step.notes[self], self._model
        # A pipeline's steps overlap, so each counts for its share of the way through.
        seconds = min(step.seconds, (step.ended - step.scheduled) / self._stages)
        later = step.next_launch.notes.get(self) if step.next_launch else None
        launched = (later and later[0]) or UNTIMED
        next_is_beyond = model.is_beyond_graphs(launched)
        is_whole_launch = next_is_beyond and seconds <= SAME * model.launch.measured_s
        was_queued = step.scheduled <= step.previous_ended
        before = self._last_delay if was_queued else _Delay()
        after = self._last_delay = _Delay(launched.prefill_tokens, is_whole_launch)
        earlier_s, self._last_gap_s = self._last_gap_s if was_queued else 0.0, seconds
        if work is None and launched.prefill_tokens:
            work = Work(launched.decodes)  # The sum that begins here needs them.
        if work is UNTIMED:
            self._summed = []
            return
        if work is None:
            return
        if work.decodes.requests and seconds > SAME * target_s:
            self.totals["steps_over_target"] += 1
        if model.launch.is_due and model.is_beyond_graphs(work):
            # Unless the next launch is as slow, this one's may have shown in the gap before.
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
