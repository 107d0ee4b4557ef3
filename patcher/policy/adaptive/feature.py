"""The hooks through which a feature changes what `adaptive` does. Each does nothing by default.

They are listed in the order in which a request meets them. A hook that is given the answer so
far returns it, changed or not, so features can build on each other without knowing each other.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..step.admission import Admission
from ..step.batch import PrefillBatch
from ..step.queue import Position
from ..step.reasons import Reason
from ..step.stats import StepRecord
from ..vllm_view.chunk import Chunk
from ..vllm_view.release import Request
from ..vllm_view.state import Key, Rank
from .size import Limit, Waiters


class Feature:
    def __init__(self, planner: Any) -> None:
        """`planner` is the `Adaptive` that calls the hooks. A feature may use its public names."""

    @staticmethod
    def is_wanted(planner: Any) -> bool:
        """Asked at the start and when the knobs change. Once built, a feature stays."""
        return True

    def on_reconfigured(self) -> None:
        """The knobs have changed."""

    def counters(self) -> Mapping[str, float]:
        return {}

    # A request arrives. The first four are called only under --shed-late.

    def refusal(self, request: Request) -> float | None:
        """The seconds after which its client should try again, or None to accept it."""
        return None

    def rivals(self, request: Request, keys: dict[Request, Key]) -> dict[Request, Key]:
        """The prompts that count when its TTFT is forecast, itself included, with their order."""
        return keys

    def can_make_room(self, request: Request) -> bool:
        """Whether `in_the_way` would free a sequence or KV blocks for it."""
        return False

    def on_refused(self, request: Request) -> None:
        """It will never be queued."""

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        """It has arrived, or been preempted."""

    # It gets its place in the queue.

    def rank(self, request: Request, rank: Rank) -> Rank:
        """A lower rank goes first, whatever the work or the wait. Asked once for each request."""
        return rank

    def move_deadline(self, request: Request) -> None:
        """Its `Wait` has just been given the usual times."""

    def position(self, request: Request, position: Position) -> Position:
        return position

    # A step begins.

    def before_step(self) -> None:
        """May move requests in the queue."""

    def to_pause(self) -> Collection[Request]:
        """The decodes that sit this step out."""
        return ()

    def in_the_way(self, blocked: Sequence[Request], lacks_sequence: bool) -> list[Request]:
        """Whom to preempt for the prompts that found no sequence or KV room in the last step."""
        return []

    def to_preempt(self) -> list[Request]:
        """Whom to preempt if nobody is in the way of a prompt."""
        return []

    def before_plan(self, batch: PrefillBatch) -> None:
        """The batch has its decodes and running prompts, and no chunk has a size yet."""

    # The step is filled, one chunk at a time.

    def before_admission(self, batch: PrefillBatch) -> None:
        """May move requests in the queue."""

    def admit_more(
        self, batch: PrefillBatch, admission: Admission, before: Key | None
    ) -> Chunk | None:
        """Nobody in the main lane can start now."""
        return None

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        """How many KV blocks must still be free once it has started."""
        return 0.0

    def waiters(self, chunk: Chunk, batch: PrefillBatch, waiters: Waiters) -> Waiters:
        """Who loses time while the chunk is computed."""
        return waiters

    def time_left_s(self, request: Request, work_s: float, usual_s: float) -> float:
        """How soon a prompt should end, given that `work_s` must be done first."""
        return usual_s

    def step_limit(self, waiters: Waiters, limit: Limit) -> Limit:
        """How long the step may take."""
        return limit

    def own_limit(self, chunk: Chunk, batch: PrefillBatch, waiters: Waiters) -> Limit | None:
        """A limit for this chunk alone, in place of the step's."""
        return None

    def after_cut(self, chunk: Chunk, reason: Reason | None) -> Reason | None:
        """The chunk was cut for time. Why later prompts get nothing, or None to go on to them."""
        return reason

    # vLLM has scheduled the step.

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        """There is no record of a step in which no prompt was running or waiting."""

    def itl_target_s(self, usual_s: float) -> float:
        """The tightest target among the requests that now decode."""
        return usual_s
