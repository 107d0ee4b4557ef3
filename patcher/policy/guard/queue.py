"""The waiting queue that vLLM sees under a policy. It works on when the policy does not."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from ..vllm_view.release import Request

# Requests that a new policy takes over from vLLM's queue in one step, so that no step is slow.
_TAKEN_IN_PER_STEP = 256


class GuardedQueue:
    """A RequestQueue in order of arrival, which tells the policy's own queue of each change."""

    def __init__(self, tell: Callable[[str, object], None], stock_queue: Any) -> None:
        self._tell = tell
        self._requests: dict[Request, None] = {}
        # Those that the policy has yet to take in. Until it has, arrivals queue behind them.
        self._untaken = stock_queue
        # While vLLM admits, it sees only the request that is on offer, if there is one.
        self.is_offering = False
        self.offer: Request | None = None

    def take_in(self) -> list[Request]:
        count = min(_TAKEN_IN_PER_STEP, len(self._untaken))
        taken = [self._untaken.pop_request() for _ in range(count)]
        self._requests |= dict.fromkeys(taken)
        return taken

    def add_request(self, request: Request) -> None:
        if self._untaken:
            self._untaken.add_request(request)
        else:
            self._requests[request] = None
            self._tell("add_request", request)

    def prepend_request(self, request: Request) -> None:
        self._requests[request] = None
        self._tell("prepend_request", request)

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        returned = dict.fromkeys(requests)
        self._requests |= returned
        self._tell("prepend_requests", returned)

    def peek_request(self) -> Request:
        for request in (self.offer,) if self.offer else self:
            return request
        raise IndexError("peek from an empty queue")

    def pop_request(self) -> Request:
        request, self.offer = self.peek_request(), None
        self.remove_request(request)
        return request

    def remove_request(self, request: Request) -> None:
        if request in self._requests:
            del self._requests[request]
            self._tell("remove_request", request)
        else:
            self._untaken.remove_request(request)

    def remove_requests(self, requests: Iterable[Request]) -> None:
        leaving = dict.fromkeys(requests)
        if self._untaken:
            self._untaken.remove_requests(leaving)
        mine = [request for request in leaving if request in self._requests]
        for request in mine:
            del self._requests[request]
        self._tell("remove_requests", mine)

    def __bool__(self) -> bool:
        return self.offer is not None if self.is_offering else bool(len(self))

    def __len__(self) -> int:
        return len(self._requests) + len(self._untaken)

    def __iter__(self) -> Iterator[Request]:
        return chain(self._requests, self._untaken)

    def __contains__(self, request: Request) -> bool:
        return request in self._requests or request in self._untaken
