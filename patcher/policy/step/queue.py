"""The waiting requests, kept in policy order so that a step never has to walk it."""

import itertools
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from ..vllm_view.release import Request
from ..vllm_view.state import Attempt, Key, attempt_of, state_of
from .batch import PrefillBatch
from .reasons import Reason

Lane = list[tuple[Key, Request]]
# Requests that move in one go. Thousands move over several steps, so that no step is slow.
_RESUMED_AT_ONCE, _REORDERED_PER_STEP = 16, 128


class Position(NamedTuple):
    key: Key
    lane: int = 0
    # The seconds of work that it adds to the queue's backlog.
    work: float = 0.0


@dataclass(slots=True)
class Deferral:
    """Requests that wait for one thing, and cost one test a step however many they are."""

    name: Hashable
    reason: Reason
    applies: Callable[[PrefillBatch], bool]
    # The prompt whose prefix they wait for, if any, and where that prefix ends.
    prefix: tuple[Request, int] | None = None
    lane: Lane = field(default_factory=list)
    # What they waited for has come, and they go back to their lanes a few at a time.
    is_over: bool = False


class WaitingQueue:
    """Each request is in a lane, in a deferral's lane, or in the step's batch."""

    def __init__(
        self,
        num_lanes: int,
        on_enter: Callable[[Request], object],
        position: Callable[[Request], Position],
    ) -> None:
        self.lanes: list[Lane] = [[] for _ in range(num_lanes)]
        self.deferrals: dict[Hashable, Deferral] = {}
        # By power of two.
        self._work: defaultdict[int, float] = defaultdict(float)
        self._on_enter = on_enter
        self._position = position
        self._where: dict[Request, tuple[Lane, Position, Deferral | None] | None] = {}
        # Those whose keys are out of date, the next to move last, and what to do to each first.
        self._stale: list[Request] = []
        self._refresh: Callable[[Request], None] | None = None
        self._places = itertools.count(1)

    def add_request(self, request: Request) -> None:
        self._enter(request, next(self._places))

    def prepend_request(self, request: Request) -> None:
        """vLLM calls this on preemption: the request starts afresh, at the front."""
        self._enter(request, -next(self._places))

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        """vLLM calls this with requests that it skipped: each keeps its place."""
        for request in requests:
            if attempt_of(request).place:
                self.put(request)
            else:
                self.add_request(request)

    def remove_request(self, request: Request) -> None:
        self.take(request)
        del self._where[request]

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in (leaving := dict.fromkeys(requests)):
            if request in self._where:
                self.remove_request(request)
        self._drop_empty_deferrals()
        if not self._where:  # All were aborted, so no step may come to let go of them.
            self._stale = [request for request in self._stale if request not in leaving]

    def __bool__(self) -> bool:
        return bool(self._where)

    def __len__(self) -> int:
        return len(self._where)

    def __contains__(self, request: Request) -> bool:
        return request in self._where

    def work_up_to(self, most: float) -> float:
        """The work of all requests whose own is about `most` or less."""
        size = math.frexp(min(most, 1e300))[1]
        return max(0.0, sum([work for own, work in self._work.items() if own <= size]))

    def position_of(self, request: Request) -> Position:
        where = self._where[request]
        return where[1] if where else self._position(request)

    def deferral_of(self, request: Request) -> Deferral | None:
        where = self._where.get(request)
        return where[2] if where else None

    def give_place(self, request: Request) -> None:
        attempt_of(request).place = next(self._places)

    def take(self, request: Request) -> None:
        """Takes a request out of its lane, for the batch. It still counts as waiting."""
        if (where := self._where.get(request)) is not None:
            lane, position, _ = where
            self._work[math.frexp(position.work)[1]] -= position.work
            del lane[bisect_left(lane, (position.key,))]
        self._where[request] = None

    def put(self, request: Request, deferral: Deferral | None = None) -> None:
        """Moves a request to where it now belongs."""
        self.take(request)
        position = self._position(request)
        if deferral is None:
            lane = self.lanes[position.lane]
        else:
            deferral = self.deferrals.setdefault(deferral.name, deferral)
            lane, deferral.is_over = deferral.lane, False
        insort(lane, (position.key, request))
        self._where[request] = (lane, position, deferral)
        self._work[math.frexp(position.work)[1]] += position.work

    def start_reordering(
        self,
        refresh: Callable[[Request], None] | None = None,
        started: Iterable[Request] = (),
        last_first: bool = False,
    ) -> None:
        """Every key is out of date. In a deep queue, old and new keys mix for some steps.

        Those that have `started` are refreshed together with the front of the queue.
        """
        self._refresh = refresh or (self._refresh if self._stale else None)
        lanes = (*self.lanes, *(deferral.lane for deferral in self.deferrals.values()))
        self._stale = [*started, *map(itemgetter(1), itertools.chain(*lanes))]
        if not last_first:
            self._stale.reverse()
        self.reorder_some()

    def reorder_some(self) -> None:
        """A request loses its deferral, which is found again when it comes up."""
        if not self._stale:
            return
        for _ in range(min(_REORDERED_PER_STEP, len(self._stale))):
            request = self._stale.pop()
            if self._refresh and not request.is_finished():
                self._refresh(request)
            if request in self._where:
                self.put(request)
        self._drop_empty_deferrals()

    def _drop_empty_deferrals(self) -> None:
        """One would keep the request that it waits for alive until the next plan."""
        self.deferrals = {name: each for name, each in self.deferrals.items() if each.lane}

    def first_of(self, rank: object) -> list[Request]:
        """In each lane, the first request whose key begins with `rank`."""
        return [lane[span.start][1] for lane, span in self._spans(rank)]

    @contextmanager
    def moving(self, rank: object) -> Iterator[None]:
        """For changing in place a `rank` that begins some keys. Those move as one, in order."""
        moved = [(lane, lane[span], span) for lane, span in self._spans(rank)]
        for lane, _, span in moved:
            del lane[span]
        yield
        for lane, entries, _ in moved:
            at = bisect_left(lane, entries[0])
            lane[at:at] = entries

    def _spans(self, rank: object) -> Iterator[tuple[Lane, slice]]:
        for lane in filter(
            None, (*self.lanes, *(deferral.lane for deferral in self.deferrals.values()))
        ):
            start = bisect_left(lane, ((rank,),))
            if start < (end := bisect_left(lane, ((rank, math.inf),), start)):
                yield lane, slice(start, end)

    def end_deferrals(self, batch: PrefillBatch, only: Reason | None = None) -> None:
        for deferral in list(self.deferrals.values()):
            if only in (None, deferral.reason) and not (deferral.lane and deferral.applies(batch)):
                deferral.is_over = True
                self._resume_some(deferral)

    def resume_before(self, key: Key | None) -> bool:
        """Resumes some whose deferral is over, if one goes before `key`. True if it did."""
        for deferral in self.deferrals.values():
            if deferral.is_over and (not deferral.lane or key is None or deferral.lane[0][0] < key):
                self._resume_some(deferral)
                return True
        return False

    def _resume_some(self, deferral: Deferral) -> None:
        for _, request in deferral.lane[:_RESUMED_AT_ONCE]:
            self.put(request)
        if not deferral.lane:
            del self.deferrals[deferral.name]

    def _enter(self, request: Request, place: int) -> None:
        state_of(request).attempt = Attempt(place)
        self._on_enter(request)
        self.put(request)
