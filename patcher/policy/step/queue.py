"""The waiting requests, kept in policy order so that a step never has to walk it."""

import itertools
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ..vllm_view.release import Request
from ..vllm_view.state import Attempt, Key, attempt_of, state_of
from .batch import PrefillBatch
from .reasons import Reason

Lane = list[tuple[Key, Request]]
# Thousands that are released together go back over several steps, so that no step is slow.
_RELEASED_AT_ONCE = 16


class Position(NamedTuple):
    key: Key
    lane: int = 0
    # The seconds of work that it adds to the queue's backlog.
    work: float = 0.0


@dataclass(slots=True)
class Hold:
    """Requests that wait for one thing, and cost one test a step however many they are."""

    name: Hashable
    reason: Reason
    applies: Callable[[PrefillBatch], bool]
    # The prompt whose prefix they wait for, if any, and where that prefix ends.
    prefix: tuple[Request, int] | None = None
    lane: Lane = field(default_factory=list)
    # What they waited for has come, and they go back to their lanes as their turn nears.
    is_over: bool = False


class WaitingQueue:
    """Each request is in a lane, in a hold's lane, or in the step's batch."""

    def __init__(
        self,
        num_lanes: int,
        on_enter: Callable[[Request], object],
        position: Callable[[Request], Position],
    ) -> None:
        self.lanes: list[Lane] = [[] for _ in range(num_lanes)]
        self.holds: dict[Hashable, Hold] = {}
        # By power of two.
        self._work: defaultdict[int, float] = defaultdict(float)
        self._on_enter = on_enter
        self._position = position
        self._where: dict[Request, tuple[Lane, Position] | None] = {}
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
        for request in requests:
            if request in self._where:
                self.remove_request(request)
        # An emptied hold would keep its request alive until the next plan.
        self.holds = {name: hold for name, hold in self.holds.items() if hold.lane}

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

    def give_place(self, request: Request) -> None:
        attempt_of(request).place = next(self._places)

    def take(self, request: Request) -> None:
        """Takes a request out of its lane, for the batch. It still counts as waiting."""
        if (where := self._where.get(request)) is not None:
            lane, position = where
            self._work[math.frexp(position.work)[1]] -= position.work
            del lane[bisect_left(lane, (position.key,))]
        self._where[request] = None

    def put(self, request: Request, hold: Hold | None = None) -> None:
        """Moves a request to where it now belongs."""
        self.take(request)
        position = self._position(request)
        if hold is None:
            lane = self.lanes[position.lane]
        else:
            hold = self.holds.setdefault(hold.name, hold)
            lane, hold.is_over = hold.lane, False
        self._insert(request, lane, position)

    def _insert(self, request: Request, lane: Lane, position: Position) -> None:
        insort(lane, (position.key, request))
        self._where[request] = (lane, position)
        self._work[math.frexp(position.work)[1]] += position.work

    def reorder_all(self) -> None:
        """Holds are given up, and found again as their requests come up."""
        self.holds.clear()
        self._work.clear()
        for lane in self.lanes:
            lane.clear()
        placed = [(self._position(r), r) for r, where in self._where.items() if where]
        for position, request in sorted(placed):
            self._insert(request, self.lanes[position.lane], position)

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
        for lane in filter(None, (*self.lanes, *(hold.lane for hold in self.holds.values()))):
            start = bisect_left(lane, ((rank,),))
            if start < (end := bisect_left(lane, ((rank, math.inf),), start)):
                yield lane, slice(start, end)

    def release_holds(self, batch: PrefillBatch, only: Reason | None = None) -> None:
        for hold in list(self.holds.values()):
            if only in (None, hold.reason) and not (hold.lane and hold.applies(batch)):
                hold.is_over = True
                self._release_some(hold)

    def release_before(self, key: Key | None) -> bool:
        """Releases more of those whose hold is over, if one goes before `key`. True if it did."""
        for hold in self.holds.values():
            if hold.is_over and (not hold.lane or key is None or hold.lane[0][0] < key):
                self._release_some(hold)
                return True
        return False

    def _release_some(self, hold: Hold) -> None:
        for _, request in hold.lane[:_RELEASED_AT_ONCE]:
            self.put(request)
        if not hold.lane:
            del self.holds[hold.name]

    def _enter(self, request: Request, place: int) -> None:
        state_of(request).attempt = Attempt(place)
        self._on_enter(request)
        self.put(request)
