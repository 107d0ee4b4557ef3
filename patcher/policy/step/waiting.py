"""Every place in which a request can wait: the policy's queue, and vLLM's own beside it."""

from collections import deque
from collections.abc import Callable, Iterator

from ..vllm_view.prefix import PrefixCache
from ..vllm_view.release import Release, Request, has_blocks
from ..vllm_view.state import attempt_of, is_new_prompt
from .queue import Position, WaitingQueue

# A connector's look-up may take milliseconds, and the step waits for it.
_ASKED_PER_STEP = 2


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
            if cache.may_be_stored(request):
                self._to_ask.append(request)

        self.position = position
        self.queue = WaitingQueue(num_lanes, on_enter, position)
        self.other_queues = release.other_queues
        self._release = release
        self._cache = cache
        self._on_queued = on_queued
        self._look_ups_due = 0
        self._cursor = 0
        self._to_ask: deque[Request] = deque()

    def __bool__(self) -> bool:
        return bool(self.queue or any(self.other_queues))

    def absorb_skipped(self) -> None:
        """Moves what vLLM skipped, and has no KV blocks, back into the policy's order."""
        skipped = self._release.skipped_queue
        if skipped and (movable := [r for r in skipped if not has_blocks(r)]):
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
                if not has_blocks(request):
                    break  # it waits to start a load, and vLLM starts those in order

    def adopt(self, request: Request) -> None:
        """Some requests never pass through the policy's queue."""
        if not attempt_of(request).place or is_new_prompt(request):
            self.queue.give_place(request)
            self._on_queued(request)

    def ask_connector(self) -> None:
        """After a step, about the prompts that it left waiting: they may have less to do."""
        to_ask, asked = self._to_ask, 0
        for _ in range(len(to_ask)):
            if asked == _ASKED_PER_STEP:
                break
            request = to_ask.popleft()
            if request in self.queue and self._cache.may_be_stored(request):
                asked += 1
                self._cache.ask_connector(request)
                self.queue.put(request)
                if self._cache.may_be_stored(request):
                    to_ask.append(request)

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
