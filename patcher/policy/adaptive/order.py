"""The orders in which prompts are served, and the ageing that bounds a wait."""

import heapq
import itertools
import math
import weakref
from collections import deque
from collections.abc import Iterator

from ..bound import Bound
from ..vllm_view.release import Request
from ..vllm_view.state import Age, Key, attempt_of, state_of

# What may still pass an aged prompt, in tokens' work: about a step or two.
SMALL_WORK = 2500
# Requests that age together are moved up over several steps, so that no step is slow.
_MOST_PROMOTIONS = 32
_WAITING = ("WAITING", "PREEMPTED")


def first_come(request: Request, by_priority: bool) -> Key:
    """vLLM's own order."""
    place = attempt_of(request).place
    if by_priority:
        return (request.priority, request.arrival_time, request.request_id, place)
    return (place,)


def least_work(request: Request, rank: tuple[bool, int], target_s: float, work: float) -> Key:
    """Among equal ranks: the overdue, those that can meet their target, and then the rest."""
    state = state_of(request)
    wait, arrival = state.wait, (state.arrived, state.attempt.place)
    if wait.age is Age.OVERDUE or state.asked.flex:
        return (rank, 0, 0.0, 0.0, *arrival)
    if wait.age is Age.AGED:
        return (rank, 1, target_s, min(work, SMALL_WORK), *arrival)
    return (rank, 2 if wait.is_late else 1, target_s, work, *arrival)


def has_flex_rank(key: Key) -> bool:
    (is_flex, _priority), *_ = key
    return bool(is_flex)


def held_back(request: Request) -> Key:
    """First-come, after every key of `least_work`."""
    return ((True, math.inf), attempt_of(request).place)


def is_overdue(request: Request) -> bool:
    return state_of(request).wait.age is Age.OVERDUE


def _is_a_prompt(request: Request) -> bool:
    return request.is_prefill_chunk or request.status.name in _WAITING


class Ageing:
    """Its clock stops while an overdue prompt is blocked: the queue then waits as stock's does."""

    def __init__(self, bound: Bound) -> None:
        self._bound = bound
        self._now = self._stopped_s = 0.0
        # In order of arrival: when, on this clock, and stock's largest backlog by then.
        self._next: dict[Age, deque[tuple[float, float, weakref.ref[Request]]]] = {
            Age.AGED: deque(),
            Age.OVERDUE: deque(),
        }
        # A heap by real arrival, which for a held prompt is long before its ageing starts.
        self._limited: list[tuple[float, int, weakref.ref[Request]]] = []
        self._ties = itertools.count()

    def watch(self, request: Request, now: float, age: Age) -> None:
        """Starts a request's wait."""
        wait = state_of(request).wait
        wait.since, wait.stopped_before, wait.age = now, self._stopped_s, age
        if age is Age.OVERDUE:
            return
        for line in self._next.values():
            line.append(
                (now - self._stopped_s, self._bound.stock.largest_backlog, weakref.ref(request))
            )

    def limit_wait(self, request: Request) -> None:
        """Held prompts fall due one after another, and would pass it and stop its clock."""
        entry = (state_of(request).arrived, next(self._ties), weakref.ref(request))
        heapq.heappush(self._limited, entry)

    def advance(self, now: float, stopped: bool) -> None:
        if stopped:
            self._stopped_s += now - self._now
        self._now = now

    def promote(self, limit_s: float) -> Iterator[Request]:
        """Ages the prompts that have waited long enough, and yields them."""
        now, promoted = self._now - self._stopped_s, 0
        while self._limited and promoted < _MOST_PROMOTIONS:
            arrived, _, reference = self._limited[0]
            if (request := reference()) and _is_a_prompt(request) and not is_overdue(request):
                if self._now - arrived < limit_s:
                    break
                state_of(request).wait.age = Age.OVERDUE
                promoted += 1
                yield request
            heapq.heappop(self._limited)
        for age, line in reversed(self._next.items()):
            while line and promoted < _MOST_PROMOTIONS:
                arrived, backlog, reference = line[0]
                if (request := reference()) is not None:
                    if now - arrived <= self._bound.patience_s(age, backlog):
                        break
                    if (wait := state_of(request).wait).age < age:
                        wait.age = age
                        promoted += 1
                        yield request
                line.popleft()

    def promote_oldest(self) -> Iterator[Request]:
        """Makes the prompt that has waited longest overdue, however short that wait."""
        line = self._next[Age.OVERDUE]
        while line:
            request = line.popleft()[2]()
            if request and _is_a_prompt(request):
                state_of(request).wait.age = Age.OVERDUE
                yield request
                return

    def excess_wait_s(self, request: Request) -> float:
        """Stock too would have waited while the clock was stopped, which excuses twice that."""
        wait = state_of(request).wait
        return self._now - wait.since - 2 * (self._stopped_s - wait.stopped_before)
