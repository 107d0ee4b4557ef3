"""Every place in which a request can wait: the policy's queue, and vLLM's own beside it."""

from collections.abc import Callable, Iterator

from ..vllm_view.prefix import PrefixCache
from ..vllm_view.release import Release, Request, holds_blocks
from ..vllm_view.state import attempt_of
from .queue import Position, WaitingQueue


class Waiting:
    def __init__(
        self,
        release: Release,
        cache: PrefixCache,
        num_lanes: int,
        position: Callable[[Request], Position],
        on_queued: Callable[[Request], None],
    ) -> None:
        def on_enter(request: Request) -> None:
            cache.look_up(request)
            on_queued(request)

        self.position = position
        self.queue = WaitingQueue(num_lanes, on_enter, position)
        self.other_queues = release.other_queues
        self._release = release
        self._cache = cache
        self._on_queued = on_queued
        self._look_ups_due = 0
        self._cursor = 0

    def __bool__(self) -> bool:
        return bool(self.queue or any(self.other_queues))

    def absorb_skipped(self) -> None:
        """Moves what vLLM skipped, and holds no KV blocks, back into the policy's order."""
        skipped = self._release.skipped_queue
        if skipped and (movable := [r for r in skipped if not holds_blocks(r)]):
            skipped.remove_requests(movable)
            self._release.put_back(movable)

    def ready_elsewhere(self) -> Iterator[Request]:
        """Requests in vLLM's other queues, which it visits first."""
        for queue in self.other_queues:
            for request in queue:
                if self._release.is_ready(request):
                    self._cache.look_up(request)
                    self.adopt(request)
                    yield request
                if not holds_blocks(request):
                    break  # it waits to start a load, and vLLM starts those in order

    def adopt(self, request: Request) -> None:
        """Some requests never pass through the policy's queue."""
        if not attempt_of(request).place:
            self.queue.give_place(request)
            self._on_queued(request)

    def expect_new_hits(self) -> None:
        self._look_ups_due = len(self.queue.lanes[-1])

    def look_up_next(self) -> None:
        """One request a step, in rotation: the cache may have made it shorter."""
        if not self._look_ups_due:
            return
        self._look_ups_due -= 1
        if lane := self.queue.lanes[-1]:
            self._cursor = (self._cursor + 1) % len(lane)
            request = lane[self._cursor][1]
            if self._cache.look_up(request):
                self.queue.put(request)
