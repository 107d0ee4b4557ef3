"""What a policy decides: the order of the queue, and the size of each chunk."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from .admission import Admission
from .batch import PrefillBatch
from ..vllm_view.chunk import Chunk
from ..vllm_view.release import Request
from ..config import Config
from .queue import Position, WaitingQueue
from .stats import StepRecord


class Planner(ABC):
    # Replaced whole, between steps.
    config: Config
    # Requests in one lane of the queue are admitted strictly in order.
    num_lanes = 1
    # Whether prompts that fit in the KV cache may pass one that does not.
    lets_smaller_pass = False

    @abstractmethod
    def position(self, request: Request) -> Position:
        """Where a waiting request belongs. Changes nothing."""

    @abstractmethod
    def plan(self, batch: PrefillBatch, admission: Admission, now: float) -> None:
        """Sizes the batch's chunks, and admits more."""

    @abstractmethod
    def on_scheduled(self, output: Any, step: StepRecord | None, now: float) -> None:
        """There is no record of a step in which no prompt was running or waiting."""

    @abstractmethod
    def gauges(self, partial: Sequence[Request], queue: WaitingQueue) -> dict[str, float]: ...

    def counters(self) -> dict[str, float]:
        return {}

    def refusal(self, request: Request, queue: WaitingQueue, now: float) -> float | None:
        return None

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        """A request has arrived, or been preempted."""
        return None

    def before_step(
        self, queue: WaitingQueue, now: float
    ) -> tuple[Collection[Request], list[Request]]:
        """The decodes that sit this step out, and the requests to preempt."""
        return (), []

    def on_decodes_alone(self, paused: Collection[Request]) -> None:
        """A step begins in which no prompt is running or waiting."""
        return None

    def steps_to_finish(self, chunk: Chunk, budget: int) -> float:
        """How many steps the rest of a prompt will take, with that many tokens to a step."""
        return chunk.left / max(1, budget)

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        """How many KV blocks must still be free once the request is admitted."""
        return 0.0

    def may_stay_partial(self, request: Request, others: Sequence[Request]) -> bool:
        """Whether one more prompt may be left part-way through, beside `others`."""
        return True

    def on_output(self, output: object, now: float) -> None:
        """A step's output has come back."""
        return None
