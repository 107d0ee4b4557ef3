"""Draws waiting requests into a step, past the limits that every policy keeps."""

import math

from .backlog import Backlog, Hold, Rank
from .cache import CacheView
from .claims import Claim, Cutter
from .queues import Queues, is_ready
from .reasons import Reason
from .ticket import Request, Scheduler, ticket_of

ANY_LENGTH = math.inf


class Admission:
    """Lives for one plan. Requests that it draws stay in hand until the step ends."""

    def __init__(
        self, scheduler: Scheduler, queues: Queues, cache: CacheView, cutter: Cutter
    ) -> None:
        self._scheduler = scheduler
        self._queues = queues
        self.backlog: Backlog = queues.backlog
        self._cache = cache
        self._cutter = cutter
        self._step = queues.step
        self._admitted = 0
        seats = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        self._seats = seats - len(scheduler.running) - scheduler.num_waiting_for_streaming_input
        # Worked out only if a request is drawn.
        self._room: int | None = None
        self._elsewhere: dict[Request, None] | None = None
        self._finished_seen = 0
        for claim in self._step.claims:
            self._keep_prefix_for_next(claim)

    def draw(
        self, short_limit: float, long_limit: float, before: Rank | None = None
    ) -> Claim | None:
        """The next request in order that may start now, if it ranks `before` that.

        A limit is ANY_LENGTH where that class may be left part-way through its prompt.
        Otherwise only a prompt that finishes within so many tokens qualifies.
        """
        step = self._step
        if step.closed is not None or not (short_limit or long_limit):
            return None
        while (request := self._next_in_line((short_limit, long_limit), before)) is not None:
            if self._admitted >= self._seats:
                step.closed = Reason.SEQUENCES
                return None
            ticket = ticket_of(request)
            if hold := self._own_hold(request) or self._prefix_hold(request):
                self._pass_over(request, hold)
                if before is not None and hold.reason is Reason.SHARED_PREFIX:
                    return None  # it has lent its rank, so `before` is out of date
                continue
            claim = self._cutter.claim(request, ticket.cached, running=False)
            limit = long_limit if ticket.long else short_limit
            if limit != ANY_LENGTH and not claim.left == claim.usable <= limit:
                return None
            if not self._reserve_blocks(request):
                # Later requests would take the blocks that this one is waiting for.
                step.closed = Reason.KV_ROOM
                return None
            self._accept(claim)
            return claim
        return None

    def _next_in_line(self, limits: tuple[float, float], before: Rank | None) -> Request | None:
        if self._elsewhere is None:
            self._elsewhere = dict.fromkeys(self._queues.ready_elsewhere())
        for request in self._elsewhere:
            if _is_within(request, limits):
                return request
        self._note_finished()
        backlog = self.backlog
        while True:
            best = None
            for shelf, limit in ((backlog.short, limits[0]), (backlog.long, limits[1])):
                if shelf and limit and (limit == ANY_LENGTH or _is_within(shelf[0][1], limits)):
                    best = shelf[0] if best is None else min(best, shelf[0])
            if best is None or (before is not None and before < best[0]):
                return None
            request = best[1]
            if not self._cache.look_up(request):
                return request
            backlog.shelve(request)

    def _note_finished(self) -> None:
        """Prompts that finish in this step leave their prefix for those admitted after them."""
        finished = self._step.finished
        if self._finished_seen < len(finished) and len(self.backlog) > self._admitted:
            for claim in finished[self._finished_seen :]:
                self._cache.expect(claim.request, claim.start)
            self._finished_seen = len(finished)
            if self.backlog.holds:
                self.backlog.release_holds(only=Reason.SHARED_PREFIX)

    def _own_hold(self, request: Request) -> Hold | None:
        scheduler, queues = self._scheduler, self._queues
        if not is_ready(scheduler, request):
            return Hold(request, Reason.NOT_READY, lambda: not is_ready(scheduler, request))
        if queues.is_resting(request):
            return Hold(request, Reason.DECLINED, lambda: queues.is_resting(request))
        if scheduler.lora_config and request.lora_request:
            adapter = request.lora_request.lora_int_id
            if queues.lacks_room_for(adapter):
                return Hold(adapter, Reason.LORA, lambda: queues.lacks_room_for(adapter))
        return None

    def _prefix_hold(self, request: Request) -> Hold | None:
        """Waiting for a prefix that another is computing beats computing it twice."""
        if request.num_computed_tokens:
            return None
        step, plain = self._step, self._cache.is_plain
        cached = ticket_of(request).cached
        for provider in step.unfinished if plain else (*step.unfinished, *step.finished):
            shared = self._cache.shared_prefix(
                request, provider.request, max(cached, provider.start)
            )
            if not shared:
                continue
            if not plain:
                self._cutter.keep_checkpoint(provider, shared)
            provider.lend(self.backlog.rank_of(request), shared)
            return self._hold_for(provider.request, shared)
        return None

    def _hold_for(self, provider: Request, shared: int) -> Hold:
        queues, plain = self._queues, self._cache.is_plain

        def applies() -> bool:
            step = queues.step
            claims = step.unfinished if plain else (*step.unfinished, *step.finished)
            return any(claim.request is provider and claim.start < shared for claim in claims)

        return Hold((provider, shared), Reason.SHARED_PREFIX, applies)

    def _pass_over(self, request: Request, hold: Hold) -> None:
        if self._elsewhere and request in self._elsewhere:
            del self._elsewhere[request]
            self._step.passed_over[request] = hold.reason
        else:
            self.backlog.shelve(request, hold)

    def _reserve_blocks(self, request: Request) -> bool:
        if self._room is None:
            self._room = self._cache.room(claim.request for claim in self._step.holders)
        needed = self._cache.blocks_needed(request)
        # With nothing running no room will free up, so vLLM's own check has the last word.
        if needed > self._room and (self._scheduler.running or self._admitted):
            return False
        self._room -= needed
        return True

    def _accept(self, claim: Claim) -> None:
        request = claim.request
        self._admitted += 1
        if self._elsewhere and request in self._elsewhere:
            del self._elsewhere[request]
        else:
            self.backlog.take(request)
        self._step.add(claim)
        self._queues.note_adapter(request)
        self._keep_prefix_for_next(claim)

    def _keep_prefix_for_next(self, claim: Claim) -> None:
        """The next in line may not be drawn until this prompt is past what they share."""
        if self._cache.is_plain:
            return
        for shelf in filter(None, (self.backlog.short, self.backlog.long)):
            request = shelf[0][1]
            beyond = max(ticket_of(request).cached, claim.start)
            if shared := self._cache.shared_prefix(request, claim.request, beyond):
                self._cutter.keep_checkpoint(claim, shared)


def _is_within(request: Request, limits: tuple[float, float]) -> bool:
    ticket = ticket_of(request)
    return bool(max(1, request.num_tokens - ticket.cached) <= limits[ticket.long])
