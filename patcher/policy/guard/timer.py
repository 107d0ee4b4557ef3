"""Matches each step's output with its launch, and so times it."""

import math
from collections import deque
from typing import Any

from ..timeline import TimedStep

# Far more steps than vLLM keeps in flight. It bounds the memory if outputs never come.
_MOST_STEPS = 64


class StepTimer:
    def __init__(self) -> None:
        self.in_flight: deque[TimedStep] = deque(maxlen=_MOST_STEPS)
        self.last_ended = -math.inf

    def start(self, output: Any, now: float) -> TimedStep | None:
        if not output.total_num_scheduled_tokens:
            return None
        self.in_flight.append(step := TimedStep(output, now))
        return step

    def finish(self, output: Any, now: float) -> TimedStep | None:
        """None for a step that was not started."""
        steps = self.in_flight
        if not (steps and (steps[0].output is output or any(s.output is output for s in steps))):
            return None
        while (step := steps.popleft()).output is not output:
            pass  # That one's output never came.
        step.ended, step.previous_ended, self.last_ended = now, self.last_ended, now
        step.next_launch = steps[-1] if steps else None
        return step
