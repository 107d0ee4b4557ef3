"""What a policy decides: the order of the queue, and the size of each chunk."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from ..config import Config
from ..timeline import TimedStep
from ..vllm_view.release import Request
from .admission import Admission
from .batch import PrefillBatch
from .parts import AdmissionRules
from .queue import Position, WaitingQueue
from .stats import StepRecord


class Planner(AdmissionRules, ABC):
    # Replaced whole, between steps.
    config: Config
    # Requests in one lane of the queue are admitted strictly in order.
    num_lanes = 1
    queue: WaitingQueue

    @abstractmethod
    def position(self, request: Request) -> Position:
        """Where a waiting request belongs. Changes nothing."""

    @abstractmethod
    def plan(self, batch: PrefillBatch, admission: Admission) -> None:
        """Sizes the batch's chunks, and admits more."""

    @abstractmethod
    def on_scheduled(self, output: Any, step: StepRecord | None, timed: TimedStep | None) -> None:
        """There is no record of a step in which no prompt was running or waiting."""

    @abstractmethod
    def gauges(self, running: Sequence[Request]) -> dict[str, float]: ...

    def counters(self) -> dict[str, float]:
        return {}

    def refusal(self, request: Request) -> float | None:
        """The seconds after which to retry, infinite if no wait helps, or None to accept."""
        return None

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        """A request has arrived, or been preempted."""
        return None

    def on_reconfigured(self) -> None:
        """`config` has been replaced."""
        return None

    def before_step(self) -> tuple[Collection[Request], list[Request]]:
        """The decodes that sit this step out, and the requests to preempt."""
        return (), []

    def on_decodes_alone(self, paused: Collection[Request]) -> None:
        """A step begins in which no prompt is running or waiting."""
        return None

    def may_stay_partial(self, request: Request, others: Sequence[Request]) -> bool:
        """Whether one more prompt may be left part-way through, beside `others`."""
        return True

    def on_output(self, timed: TimedStep | None) -> None:
        """A step's output has come back."""
        return None
