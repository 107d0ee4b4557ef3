"""Matches each step's output with its launch, and so times it."""

import math
from collections import deque
from typing import Generic, TypeVar

_Note = TypeVar("_Note")
_MOST_STEPS = 64


class InFlight(Generic[_Note]):
    def __init__(self) -> None:
        # Oldest first: the scheduler's output, when it was made, and the caller's note.
        self.steps: deque[tuple[object, float, _Note]] = deque(maxlen=_MOST_STEPS)
        self.last_done = -math.inf

    def start(self, step: object, note: _Note, now: float) -> None:
        self.steps.append((step, now, note))

    def finish(self, step: object, now: float) -> tuple[_Note, float, float] | None:
        """Its note, when it was scheduled, and its seconds. None if it was never started."""
        steps = self.steps
        if not (steps and (steps[0][0] is step or any(each[0] is step for each in steps))):
            return None
        while (found := steps.popleft())[0] is not step:
            pass  # Its output never came.
        _, scheduled, note = found
        # A queued step began when the last one ended; after an idle gap, when scheduled.
        began, self.last_done = max(scheduled, self.last_done), now
        return note, scheduled, now - began
