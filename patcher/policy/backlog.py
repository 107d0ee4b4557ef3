"""The waiting queue, indexed so that a step never has to walk it."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .reasons import Reason
from .ticket import Request, Ticket, ticket_of

# Ends with the ticket's place, so no two are equal.
Rank = tuple[Any, ...]
Shelf = list[tuple[Rank, Request]]


@dataclass(slots=True)
class Hold:
    """Requests that wait for one thing, and cost one test a step however many they are."""

    key: Hashable
    reason: Reason
    applies: Callable[[], bool]
    shelf: Shelf = field(default_factory=list)


class Backlog:
    """Stands in for vLLM's `waiting` queue, whose RequestQueue methods it keeps.

    A request is on the short or the long shelf, on a hold's shelf, or in hand while a step
    considers it. `rank` classifies it, on its ticket, and gives its position on any shelf.
    """

    def __init__(
        self, look_up: Callable[[Request], bool], rank: Callable[[Request, Ticket], Rank]
    ) -> None:
        self.short: Shelf = []
        self.long: Shelf = []
        self.holds: dict[Hashable, Hold] = {}
        # Set while vLLM admits: the queue then shows only the request to admit next.
        self._next_offer: Callable[[], Request | None] | None = None
        self._offered: Request | None = None
        # The sum of `ticket.work` over the shelves.
        self.work = 0.0
        self._look_up = look_up
        self._rank = rank
        self._where: dict[Request, tuple[Shelf, Rank, float] | None] = {}
        self._places = itertools.count(1)
        self._cursor = 0

    def show_only(self, next_offer: Callable[[], Request | None] | None) -> None:
        self._next_offer, self._offered = next_offer, None

    def add_request(self, request: Request) -> None:
        self._enter(request, next(self._places))

    def prepend_request(self, request: Request) -> None:
        """vLLM calls this on preemption: the request starts afresh, at the front."""
        self._enter(request, -next(self._places))

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        """vLLM calls this with requests that it skipped: each keeps its place."""
        for request in requests:
            if ticket_of(request).place:
                self.shelve(request)
            else:
                self.add_request(request)

    def peek_request(self) -> Request:
        if self._offered is not None or (self._next_offer is not None and self):
            return self._offered
        shelves = (self.short, self.long, *(hold.shelf for hold in self.holds.values()))
        return sorted(shelf[0] for shelf in shelves if shelf)[0][1]

    def pop_request(self) -> Request:
        request = self._offered or self.peek_request()
        self._offered = None
        self.remove_request(request)
        return request

    def remove_request(self, request: Request) -> None:
        self.take(request)
        del self._where[request]

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request in self._where:
                self.remove_request(request)

    def __bool__(self) -> bool:
        if self._next_offer is None:
            return bool(self._where)
        if self._offered is None:
            self._offered = self._next_offer()
        return self._offered is not None

    def __len__(self) -> int:
        return len(self._where)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._where)

    def __contains__(self, request: Request) -> bool:
        return request in self._where

    def rank_of(self, request: Request) -> Rank:
        return self._rank(request, ticket_of(request))

    def take(self, request: Request) -> None:
        """Takes a request in hand. It still counts as waiting."""
        if (where := self._where.get(request)) is not None:
            shelf, rank, work = where
            self.work -= work
            del shelf[bisect_left(shelf, (rank,))]
        self._where[request] = None

    def shelve(self, request: Request, hold: Hold | None = None) -> None:
        self.take(request)
        rank, ticket = self.rank_of(request), ticket_of(request)
        if hold is not None:
            shelf = self.holds.setdefault(hold.key, hold).shelf
        else:
            shelf = self.long if ticket.long else self.short
        insort(shelf, (rank, request))
        self._where[request] = (shelf, rank, ticket.work)
        self.work += ticket.work

    def release_holds(self, only: Reason | None = None) -> None:
        for hold in list(self.holds.values()):
            if only in (None, hold.reason) and not (hold.shelf and hold.applies()):
                del self.holds[hold.key]
                for _, request in hold.shelf[::-1]:
                    self.shelve(request)

    def rank_again(self, request: Request) -> None:
        if (where := self._where.get(request)) is not None and where[0] is self.long:
            self.shelve(request)

    def look_again(self) -> None:
        """Looks up the next long request in rotation: the cache may have made it shorter."""
        if self.long:
            self._cursor = (self._cursor + 1) % len(self.long)
            request = self.long[self._cursor][1]
            if self._look_up(request):
                self.shelve(request)

    def _enter(self, request: Request, place: int) -> None:
        # A preemption does not make a request young again.
        request.prefill_ticket = Ticket(place, arrived_at=ticket_of(request).arrived_at)
        self._look_up(request)
        self.shelve(request)
