"""The waiting queue that vLLM sees under a policy. It works on when the policy does not."""

from collections.abc import Callable, Iterable, Iterator

from ..vllm_view.release import Request


class GuardedQueue:
    """A RequestQueue in order of arrival, which tells the policy's own queue of each change."""

    def __init__(self, tell: Callable[[str, object], None]) -> None:
        self._tell = tell
        self._requests: dict[Request, None] = {}
        # While vLLM admits, it sees only the request that is on offer, if there is one.
        self.is_offering = False
        self.offer: Request | None = None

    def add_request(self, request: Request) -> None:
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
        for request in (self.offer,) if self.offer else self._requests:
            return request
        raise IndexError("peek from an empty queue")

    def pop_request(self) -> Request:
        request, self.offer = self.peek_request(), None
        self.remove_request(request)
        return request

    def remove_request(self, request: Request) -> None:
        del self._requests[request]
        self._tell("remove_request", request)

    def remove_requests(self, requests: Iterable[Request]) -> None:
        mine = [request for request in dict.fromkeys(requests) if request in self._requests]
        for request in mine:
            del self._requests[request]
        self._tell("remove_requests", mine)

    def __bool__(self) -> bool:
        return self.offer is not None if self.is_offering else bool(self._requests)

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def __contains__(self, request: Request) -> bool:
        return request in self._requests
