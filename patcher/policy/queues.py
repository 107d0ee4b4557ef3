"""Every place in which a request can wait, seen as one."""

from collections.abc import Callable, Iterator

from .backlog import Backlog, Rank
from .cache import CacheView
from .decodes import Decodes
from .reasons import Reason
from .step import Step
from .ticket import Request, Scheduler, Ticket, ticket_of


def is_ready(scheduler: Scheduler, request: Request) -> bool:
    """Whether vLLM's waiting loop would let the request through, were it to look now."""
    if getattr(request, "num_stale_output_tokens", 0) and not request.drop_stale_output:
        return False
    if not scheduler._is_blocked_waiting_status(request.status):
        return True
    if request.status.name == "WAITING_FOR_REMOTE_KVS":
        return request.request_id in scheduler.finished_recving_kv_req_ids
    if request.status.name == "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR":
        return getattr(request.structured_output_request, "grammar", None) is not None
    return False


def _holds_blocks(request: Request) -> bool:
    return bool(request.num_computed_tokens or request.status.name == "WAITING_FOR_REMOTE_KVS")


class Queues:
    """Installs the backlog as vLLM's `waiting`. Its other queues stay as they are."""

    def __init__(
        self, scheduler: Scheduler, cache: CacheView, rank: Callable[[Request, Ticket], Rank]
    ) -> None:
        self._scheduler = scheduler
        self._cache = cache
        waiting = scheduler.waiting
        # Found by type: their names and number change between releases.
        self.others = [
            queue
            for queue in vars(scheduler).values()
            if type(queue) is type(waiting) and queue is not waiting
        ]
        self._skipped = getattr(scheduler, "skipped_waiting", ())
        self.backlog = Backlog(cache.look_up, rank)
        if hasattr(waiting, "_queue"):  # a wrapper that tallies the queue for logging
            waiting._queue = self.backlog
        else:
            scheduler.waiting = self.backlog
        self.step = Step(0, 0, [], Decodes(), frozen=False)
        self._adapters: set[int] | None = None

    def begin(self, step: Step) -> None:
        self.step = step
        self._adapters = None

    def absorb_skipped(self) -> None:
        """Moves what waits in `skipped_waiting` without KV blocks back into queue order."""
        if self._skipped and (movable := [r for r in self._skipped if not _holds_blocks(r)]):
            self._scheduler.skipped_waiting.remove_requests(movable)
            self.backlog.prepend_requests(movable)

    def ready_elsewhere(self) -> Iterator[Request]:
        """Requests in vLLM's other queues, which it visits first."""
        for queue in self.others:
            for request in queue:
                if is_ready(self._scheduler, request):
                    self._cache.look_up(request)
                    self.backlog.rank_of(request)  # classifies it
                    yield request
                if not _holds_blocks(request):
                    break  # it waits to start a load, and vLLM starts those in order

    def reason_elsewhere(self, request: Request) -> Reason:
        if not is_ready(self._scheduler, request):
            return Reason.NOT_READY
        return self.step.reason_for(ticket_of(request).long)

    def is_resting(self, request: Request) -> bool:
        """With no prefill running, a retry takes budget from nobody."""
        return bool(self.step.holders) and ticket_of(request).rest_until > self.step.number

    def lacks_room_for(self, adapter: int) -> bool:
        if self._adapters is None:
            # Counts running requests that sit this step out too: they will be back.
            requests = (*self._scheduler.running, *(claim.request for claim in self.step.claims))
            self._adapters = {r.lora_request.lora_int_id for r in requests if r.lora_request}
        limit: int = self._scheduler.lora_config.max_loras
        return adapter not in self._adapters and len(self._adapters) >= limit

    def note_adapter(self, request: Request) -> None:
        if self._adapters is not None and request.lora_request:
            self._adapters.add(request.lora_request.lora_int_id)
