"""Times steps from when they are scheduled and when their output comes back.

Under async scheduling the engine collects a step's output only after it has launched the next,
and launching a large step can take long. The gap between two outputs is a step's time only if
both were equally late. Other gaps are added up until their errors cancel.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from .step_time import SAME, StepTimeModel, Work

_MOST_IN_FLIGHT = 64
_MOST_STEPS_IN_A_SUM = 16
# Launches count as equally slow if the smaller has this share of the larger's prefill tokens.
_ALIKE = 0.75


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
        self._in_flight: deque[_Started] = deque(maxlen=_MOST_IN_FLIGHT)
        self._last_done = float("-inf")
        # The prefill tokens of the launch that held up the last output, and the sum's first.
        self._last_launch = self._first_launch = 0
        self._summed: list[Work] = []
        self._summed_seconds = 0.0

    def start(self, step: object, work: Work | None, target_s: float, now: float) -> None:
        """`work` is None for decodes alone that were not measured."""
        self._in_flight.append(_Started(step, now, work, target_s))

    def finish(self, step: object, now: float) -> None:
        in_flight = self._in_flight
        if not any(started.step is step for started in in_flight):
            return
        while in_flight[0].step is not step:
            in_flight.popleft()  # its output never came
        last_done, self._last_done = self._last_done, now
        _, scheduled, work, target_s = in_flight.popleft()
        launched = in_flight[-1].work if in_flight else None
        before = self._last_launch if scheduled <= last_done else 0
        after = self._last_launch = launched.prefill_tokens if launched else 0
        if work is None and launched and after:
            work = Work(launched.decodes)
        if work is None:
            return
        # A queued step began when the last one ended; after an idle gap, when scheduled.
        seconds = min(now - last_done, (now - scheduled) / self._stages)
        if work.decodes.requests and seconds > SAME * target_s:
            self.totals["steps_over_target"] += 1
        if _are_alike(before, after):
            self._learn([work], seconds)
            return
        if not self._summed or len(self._summed) == _MOST_STEPS_IN_A_SUM:
            self._summed, self._summed_seconds, self._first_launch = [], 0.0, before
        self._summed.append(work)
        self._summed_seconds += seconds
        if _are_alike(self._first_launch, after):
            self._learn(self._summed, self._summed_seconds)
            self._summed = []

    def _learn(self, steps: list[Work], seconds: float) -> None:
        if seconds > 0 and any(work.tokens for work in steps):
            predicted = self._model.learn(steps, seconds)
            self.totals["timed_steps"] += len(steps)
            self.totals["predicted_step_seconds"] += predicted
            self.totals["actual_step_seconds"] += seconds
            self.totals["step_error_seconds"] += abs(predicted - seconds)


def _are_alike(tokens: int, other: int) -> bool:
    return min(tokens, other) >= _ALIKE * max(tokens, other)
