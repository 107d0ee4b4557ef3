"""Brings waiting requests into a batch in policy order, passing over those that must wait."""

import math
from collections.abc import Sequence

from ..vllm_view.chunk import Chunk
from ..vllm_view.prefix import PrefixCache
from ..vllm_view.release import Request, has_blocks
from ..vllm_view.state import Key, attempt_of, state_of, stretch_left
from .batch import PrefillBatch
from .parts import Parts
from .queue import Deferral
from .reasons import Reason

ANY_LENGTH = math.inf
# Requests at the front of the queue that a step looks at, so that it costs the same at any depth.
MOST_LOOKED_AT = 16
# Requests that one plan may defer or move, besides those that it admits.
_MOST_MOVES = 64
# A plan seeks a prompt that fits in the KV cache behind this many that do not.
_MOST_BLOCKED = 4
# A prompt that could not start is retried within this many steps, as some causes end unannounced.
RETRY_STEPS = 8


class Admission:
    """Lives for one plan."""

    def __init__(self, batch: PrefillBatch, parts: Parts) -> None:
        self.queue = parts.waiting.queue
        self.new_prefix_waiters = 0
        self._batch = batch
        self._waiting = parts.waiting
        self._cache = parts.cache
        self._alignment = parts.alignment
        self._release = parts.release
        self._rules = parts.rules
        self._moves_left = _MOST_MOVES
        self._elsewhere: dict[Request, None] | None = None
        self._finished_seen = 0
        for chunk in batch.chunks:
            self._keep_prefix_for_next(chunk)
        if deferral := self.queue.deferrals.get(Reason.KV_ROOM):
            batch.blocked += [
                request for _, request in deferral.lane if request not in batch.blocked
            ]

    def admit_next(self, limits: Sequence[float], before: Key | None = None) -> Chunk | None:
        """Adds the next request that may start now, if its key is `before` that one.

        Each lane has a limit: ANY_LENGTH where a request may be left part-way through its
        prompt, and otherwise the tokens within which it must finish.
        """
        batch = self._batch
        if batch.closed is not None or not any(limits):
            return None
        while (found := self._next_in_line(limits, before)) is not None:
            request, limit = found
            if not batch.has_free_sequence:
                batch.closed = Reason.SEQUENCES
                batch.blocked.append(request)
                return None
            if request.lora_request and self._keeps_an_adapter_busy(request):
                batch.closed = Reason.LORA
                return None
            if deferral := self._own_deferral(request) or self._prefix_deferral(request):
                self._pass_over(request, deferral)
                if before is not None and deferral.reason is Reason.SHARED_PREFIX:
                    self.new_prefix_waiters += 1
                    return None  # what it waits for is more urgent now, so `before` is out of date
                continue
            attempt = attempt_of(request)
            chunk = self._alignment.empty_chunk(request, attempt.hit.cached, running=False)
            if limit != ANY_LENGTH and not chunk.left == chunk.usable <= limit:
                return None
            if not self._try_add(chunk):
                if batch.closed:
                    return None
                continue
            if self._elsewhere and request in self._elsewhere:
                del self._elsewhere[request]
            else:
                self.queue.take(request)
            self._keep_prefix_for_next(chunk)
            return chunk
        return None

    def _try_add(self, chunk: Chunk) -> bool:
        batch, request = self._batch, chunk.request
        # What a request that has blocks still needs is already set aside.
        blocks = 0 if has_blocks(request) else self._cache.blocks_needed(request)
        blocks += chunk.attempt.retry.extra_blocks + self._release.blocks_for_drafts(request)
        if chunk.usable < chunk.left or chunk.left > chunk.block:
            blocks += self._release.state_blocks(chunk.left // chunk.block)
        rules, budget = self._rules, batch.budget_offered
        steps = sum([rules.steps_to_finish(c, budget) for c in (*batch.unfinished, chunk)])
        if batch.try_add(chunk, blocks, steps, rules.blocks_to_leave(request, batch)):
            self._cache.keep_junction(chunk)
            return True
        batch.blocked.append(request)
        chunk.attempt.lacked_blocks = max(1, blocks)
        if self._may_be_passed(request, blocks):
            self._pass_over(request, self._room_deferral(request))
        else:
            batch.closed = Reason.KV_ROOM
        return False

    def _may_be_passed(self, request: Request, blocks: int) -> bool:
        batch = self._batch
        if not self._rules.lets_smaller_pass or len(batch.blocked) > _MOST_BLOCKED:
            return False
        return not self._is_overdue(request) or batch.room.keep_for(request, blocks)

    def _room_deferral(self, request: Request) -> Deferral:
        """While no block or sequence comes free, the prompt is not tried again in every step."""
        batch, free_blocks = self._batch, self._release.pool.get_num_free_blocks
        if self._is_overdue(request) or batch.chunks or not batch.decodes.requests:
            return Deferral(None, Reason.KV_ROOM, lambda _: False)
        free, sequences, last = free_blocks(), batch.free_sequences, batch.step_number + RETRY_STEPS

        def applies(later: PrefillBatch) -> bool:
            is_alike = later.free_sequences == sequences and free_blocks() <= free
            return is_alike and later.step_number < last and not later.running

        return Deferral(Reason.KV_ROOM, Reason.KV_ROOM, applies)

    def _is_overdue(self, request: Request) -> bool:
        return state_of(request).wait.deadline < self._rules.now

    def _next_in_line(
        self, limits: Sequence[float], before: Key | None
    ) -> tuple[Request, float] | None:
        if self._elsewhere is None:
            self._elsewhere = dict.fromkeys(self._ready_elsewhere())
        for request in self._elsewhere:
            if stretch_left(request)[1] <= (limit := limits[self._waiting.position(request).lane]):
                return request, limit
        if not self._release.takes_new_requests():
            return None
        self._note_finished()
        queue = self.queue
        while self._moves_left + self._batch.num_admitted > 0:
            heads = [
                (*lane[0], limit)
                for lane, limit in zip(queue.lanes, limits, strict=True)
                if lane and limit and (limit == ANY_LENGTH or stretch_left(lane[0][1])[1] <= limit)
            ]
            head = min(heads, default=None)
            if not (queue.deferrals and queue.resume_before(head[0] if head else before)):
                if head is None or (before is not None and before < head[0]):
                    return None
                if not self._cache.look_up(head[1]):
                    return head[1:]
                queue.put(head[1])
            self._moves_left -= 1
        return None

    def _ready_elsewhere(self) -> list[Request]:
        """vLLM stops at the first request that it has no blocks for.

        If nothing runs, only another waiting request can free some, by ending. So among those that
        already have blocks, the ones that vLLM has turned down least are offered.
        """
        batch, ready = self._batch, list(self._waiting.ready_elsewhere())
        if len(ready) < 2 or batch.running or batch.decodes.requests:
            return ready
        refusals = {r: attempt_of(r).retry.extra_blocks for r in ready if has_blocks(r)}
        fewest = min(refusals.values(), default=0)
        batch.passed_over |= {r: Reason.KV_ROOM for r, count in refusals.items() if count > fewest}
        return [request for request in ready if refusals.get(request, fewest) == fewest]

    def _note_finished(self) -> None:
        """Prompts that finish in this step leave their prefix for those admitted after them."""
        batch = self._batch
        if self._finished_seen < len(batch.finished) and len(self.queue) > batch.num_admitted:
            for chunk in batch.finished[self._finished_seen :]:
                self._cache.expect(chunk.request, chunk.start)
            self._finished_seen = len(batch.finished)
            if self.queue.deferrals:
                self.queue.end_deferrals(batch, only=Reason.SHARED_PREFIX)

    def _own_deferral(self, request: Request) -> Deferral | None:
        is_ready = self._release.is_ready
        if not is_ready(request):
            return Deferral(request, Reason.NOT_READY, lambda _: not is_ready(request))
        if _is_backing_off(request, self._batch):
            return Deferral(request, Reason.DECLINED, lambda batch: _is_backing_off(request, batch))
        if request.lora_request:
            adapter = request.lora_request.lora_int_id
            if self._batch.lacks_room_for(adapter):
                return Deferral(adapter, Reason.LORA, lambda batch: batch.lacks_room_for(adapter))
        return None

    def _keeps_an_adapter_busy(self, request: Request) -> bool:
        """Whether an overdue prompt before it waits for an adapter's slot to come free."""
        deferrals = (
            deferral for deferral in self.queue.deferrals.values() if deferral.reason is Reason.LORA
        )
        firsts = [
            deferral.lane[0]
            for deferral in deferrals
            if deferral.lane and self._is_overdue(deferral.lane[0][1])
        ]
        return bool(firsts) and min(firsts)[0] < self._waiting.position(request).key

    def _prefix_deferral(self, request: Request) -> Deferral | None:
        """Waiting for a prefix that another is computing beats computing it twice."""
        if request.num_computed_tokens:
            return None
        cache = self._cache
        cached = attempt_of(request).hit.cached
        for chunk in _not_yet_readable(self._batch, cache):
            if shared := cache.shared_prefix(request, chunk.request, max(cached, chunk.start)):
                cache.wait_for(chunk, shared, self._waiting.position(request).key)
                return _until_computed(chunk.request, shared, cache)
        return None

    def _pass_over(self, request: Request, deferral: Deferral) -> None:
        self._moves_left -= 1
        if self._elsewhere and request in self._elsewhere:
            del self._elsewhere[request]
            self._batch.passed_over[request] = deferral.reason
        else:
            self.queue.put(request, deferral)

    def _keep_prefix_for_next(self, chunk: Chunk) -> None:
        """Keeps the state at a prefix that the next in line shares, before this one is past it."""
        if self._cache.is_plain:
            return
        for lane in filter(None, self.queue.lanes):
            request = lane[0][1]
            beyond = max(attempt_of(request).hit.cached, chunk.start)
            if shared := self._cache.shared_prefix(request, chunk.request, beyond):
                self._cache.keep_checkpoint(chunk, shared)


def _is_backing_off(request: Request, batch: PrefillBatch) -> bool:
    """With no prefill running, a retry takes budget from nobody."""
    return bool(batch.running) and attempt_of(request).retry.not_before_step > batch.step_number


def _not_yet_readable(batch: PrefillBatch, cache: PrefixCache) -> Sequence[Chunk]:
    return batch.unfinished if cache.is_plain else (*batch.unfinished, *batch.finished)


def _until_computed(provider: Request, shared: int, cache: PrefixCache) -> Deferral:
    def applies(batch: PrefillBatch) -> bool:
        chunks = _not_yet_readable(batch, cache)
        return any(chunk.request is provider and chunk.start < shared for chunk in chunks)

    return Deferral((provider, shared), Reason.SHARED_PREFIX, applies, (provider, shared))
