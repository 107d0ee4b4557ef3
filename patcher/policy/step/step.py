"""One call of `schedule()`: plans a batch, then keeps vLLM to the plan. Read it top to bottom.

A plan is a forecast. vLLM may still cut or decline a chunk, so the limits are checked again on its
real numbers, and budget that it leaves unused is planned again for those waiting.
"""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import measure_decodes, prefill_budget
from ..vllm_view.release import Request, mark_shared_boundary
from .admission import RETRY_STEPS, Admission
from .batch import PrefillBatch
from .parts import Parts
from .planner import Planner
from .reasons import Reason
from .stats import StepRecord


class Start(NamedTuple):
    token_budget: int
    # Under data parallelism, some steps take no prefills.
    throttled: bool
    has_preempted: bool
    paused: Collection[Request]
    # vLLM's own tokens by request id, which it fills as the step goes on.
    scheduled: dict[str, int]


class Step:
    # 1. Plan: set the decodes' tokens aside, and let the planner fill the rest.

    def __init__(
        self, parts: Parts, planner: Planner, prefilling: list[Request], start: Start
    ) -> None:
        self._parts = parts
        self._planner = planner
        self._queue = parts.waiting.queue
        self._start = start
        self._scheduled = start.scheduled
        self._chunks: dict[Request, Chunk] = {}
        self._offers: deque[Request] = deque()
        # Admissions that vLLM was shown, and those that it took as far as allocating.
        self._offered: set[Request] = set()
        self._answered: dict[Request, bool] = {}
        self._partial: list[Request] | None = None

        scheduler = parts.scheduler
        running = [parts.alignment.empty_chunk(r, r.num_computed_tokens, True) for r in prefilling]
        decodes = measure_decodes(scheduler, start.paused)
        budget = prefill_budget(scheduler, start.token_budget, decodes)
        batch = PrefillBatch(scheduler, parts.release, budget, running, decodes, start.throttled)
        if start.has_preempted:
            batch.closed = Reason.DECLINED
        parts.waiting.absorb_skipped()
        self._queue.end_deferrals(batch)
        for chunk in running:
            if chunk.start < chunk.attempt.hit.awaited_until:
                self._recount_waiters(chunk)
        parts.waiting.look_up_next()
        self._plan(batch)

    def _recount_waiters(self, chunk: Chunk) -> None:
        """A prompt is urgent only for those that still wait for its prefix."""
        chunk.attempt.hit.awaited_until = 0
        for deferral in self._queue.deferrals.values():
            if deferral.lane and (awaited := deferral.prefix) and awaited[0] is chunk.request:
                self._parts.cache.wait_for(chunk, awaited[1], deferral.lane[0][0])

    def _plan(self, batch: PrefillBatch) -> None:
        parts, self._batch = self._parts, batch
        unpausable = [chunk for chunk in batch.chunks if self._must_not_pause(chunk.request)]
        reserve = min(batch.budget, sum(chunk.next_size() for chunk in unpausable))
        batch.budget -= reserve
        self._planner.plan(batch, Admission(batch, parts))
        batch.budget += reserve
        for chunk in unpausable:
            batch.resize(chunk, chunk.num_new_tokens or min(batch.budget, chunk.next_size()))
        is_empty = batch.budget == self._start.token_budget and not self._chunks
        if is_empty and batch.chunks and not self._is_anyone_decoding():
            # No chunk that the policy would choose fits even an empty step: let vLLM cut.
            batch.resize(batch.chunks[0], min(batch.budget, batch.chunks[0].left))
        for chunk in batch.chunks:
            self._chunks[chunk.request] = chunk
            if chunk.running:
                _mark_checkpoint(chunk)
            elif chunk.num_new_tokens and chunk.request in self._queue:
                self._offers.append(chunk.request)
            elif chunk.num_new_tokens:
                self._offered.add(chunk.request)

    def _is_anyone_decoding(self) -> bool:
        """In a pipeline, that is so even in a step with no decode."""
        running, paused = self._parts.scheduler.running, self._start.paused
        return not all(request.is_prefill_chunk or request in paused for request in running)

    def _must_not_pause(self, request: Request) -> bool:
        sampling = request.sampling_params if self._parts.release.loses_paused_logprobs else None
        return sampling is not None and sampling.prompt_logprobs is not None

    # 2. vLLM walks the running requests, and asks how much each prompt may take.

    def running_chunk(self, request: Request, num_new_tokens: int) -> int:
        chunk = self._chunks.get(request)
        return min(num_new_tokens, chunk.num_new_tokens) if chunk else 0

    # 3. vLLM walks the waiting requests. It is offered the planned ones, one at a time.

    def next_offer(self) -> Request | None:
        offers, others = self._offers, any(self._parts.waiting.other_queues)
        if offers and offers[0] not in self._queue:
            offers.popleft()
        # vLLM visits its other queues first.
        if not (offers or others) and self._fell_short():
            self._plan_again()
        if not offers:
            return None
        self._offered.add(offers[0])
        return offers[0]

    def _fell_short(self) -> bool:
        """Whether vLLM took less than planned. Unused room for drafts is too little to count."""
        scheduled = self._scheduled
        return any(self._queue.lanes) and any(
            scheduled.get(chunk.request.request_id, 0)
            < min(chunk.num_new_tokens, chunk.request.num_tokens - chunk.start)
            for chunk in self._batch.chunks
        )

    def _plan_again(self) -> None:
        parts, previous = self._parts, self._batch
        running = [parts.alignment.empty_chunk(r, self._end(r), True) for r in self._left_partial()]
        budget = self._start.token_budget - sum(self._scheduled.values())
        batch = PrefillBatch(
            parts.scheduler, parts.release, budget, running, previous.decodes, frozen=True
        )
        batch.taken = [(start, tokens) for _, start, tokens in self._taken()]
        batch.finished = [c for c in previous.finished if self._has_ended(c.request)]
        batch.closed, batch.blocked = previous.closed, previous.blocked
        batch.target_s, batch.growth = previous.target_s, previous.growth
        parts.cache.forget_expected()
        for chunk in previous.chunks:
            if not chunk.num_new_tokens and chunk.request in self._queue:
                self._queue.put(chunk.request)  # it is first in line for what is left
        self._plan(batch)

    def first_chunk(self, request: Request, computed: int, num_new_tokens: int) -> int:
        # vLLM has found its real cache hit. It may yet drop the chunk, so note the hit now.
        self._parts.cache.correct(request, computed)
        chunk = self._chunks.get(request)
        # With no tokens planned it is about to be passed over. With one token left, anything
        # more is a speculative window, which must stay whole.
        if chunk is None or not chunk.num_new_tokens or request.num_tokens - computed <= 1:
            return num_new_tokens
        _mark_checkpoint(chunk)
        # If its hit has gone, the few tokens planned would be rounded down to no block at all.
        least = chunk.block if computed < chunk.start else 1
        return min(num_new_tokens, max(least, chunk.num_new_tokens))

    def admits(self, request: Request, computed: int, num_new_tokens: int) -> bool:
        """vLLM has made its own cuts, and is about to allocate."""
        chunk = self._chunks.get(request)
        allowed = (
            chunk is not None
            and not self._would_repeat_a_prefix(chunk, computed)
            and self._keeps_limits(chunk, computed + num_new_tokens)
        )
        self._answered[request] = allowed
        return allowed

    def _would_repeat_a_prefix(self, chunk: Chunk, computed: int) -> bool:
        """A hit smaller than planned may leave it with a prefix that another is computing."""
        shared = self._parts.cache.shared_prefix
        others = self._left_partial() if computed < chunk.start else ()
        return any(shared(chunk.request, r, max(computed, r.num_computed_tokens)) for r in others)

    def _keeps_limits(self, chunk: Chunk, end: int) -> bool:
        request = chunk.request
        if not chunk.num_new_tokens:
            return False
        if end >= request.num_tokens:
            return True
        off_plan = end != chunk.start + chunk.num_new_tokens
        if off_plan and any(low < end < high for low, high in chunk.spans):
            return False
        if self._partial is None:
            self._partial = self._left_partial()
        if not self._planner.may_stay_partial(request, self._partial):
            return False
        self._partial.append(request)
        return True

    # 4. Record what vLLM really scheduled, and learn from what it did not.

    def finish(self) -> StepRecord:
        parts, batch = self._parts, self._batch
        reasons = dict(batch.passed_over)
        for chunk in (*batch.running, *self._chunks.values()):
            if chunk.request.request_id not in self._scheduled:
                reasons[chunk.request] = self._why_nothing(chunk)
        taken = self._taken()
        for request, chunk in self._chunks.items():
            self._learn_from_answer(chunk)
            if request in self._queue:
                self._queue.put(request)
            elif request.request_id in self._scheduled:
                parts.cache.drop_needless_state(chunk)
        record = StepRecord(
            batch.decodes,
            tuple(taken),
            # In a throttled step every prompt is held back alike, so nobody has missed out.
            ()
            if self._start.throttled
            else tuple(c for r, c in self._chunks.items() if r in reasons),
            reasons,
            tuple(map(batch.reason_for, range(self._planner.num_lanes))),
            batch.shortage,
            batch.closed,
            batch.target_s,
            batch.growth,
            tuple(batch.blocked),
            [request for request in self._running_prompts() if request.is_prefill_chunk],
        )
        # Where no slot was free for anyone, the next in line is looked up when one is.
        if batch.finished and Reason.SLOTS not in batch.lane_reasons.values():
            parts.waiting.expect_new_hits()
        parts.cache.forget_expected()
        return record

    def _why_nothing(self, chunk: Chunk) -> Reason:
        batch = self._batch
        if chunk.num_new_tokens or chunk.request not in self._chunks or batch.is_backing_off(chunk):
            return Reason.DECLINED
        if chunk.is_divisible or not batch.budget_offered or batch.shortage is not Reason.BUDGET:
            return batch.shortage
        return Reason.ALIGNMENT

    def _learn_from_answer(self, chunk: Chunk) -> None:
        request, retry = chunk.request, chunk.attempt.retry
        if request.request_id in self._scheduled:
            retry.backoff_steps = retry.not_before_step = 0
        elif self._start.throttled or request.status.name == "WAITING_FOR_REMOTE_KVS":
            return
        elif self._answered.get(request):
            retry.extra_blocks += 1
        elif chunk.num_new_tokens and (
            chunk.running or (request in self._offered and request not in self._answered)
        ):
            retry.backoff_steps = min(2 * retry.backoff_steps or 1, RETRY_STEPS)
            retry.not_before_step = self._batch.step_number + 1 + retry.backoff_steps

    # What has been scheduled so far.

    def _taken(self) -> list[tuple[Request, int, int]]:
        """Each prompt scheduled so far, where its chunk starts, and its size."""
        return [
            (request, chunk.start if chunk.running else chunk.attempt.hit.cached, tokens)
            for request, chunk in self._chunks.items()
            if (tokens := self._scheduled.get(request.request_id))
        ]

    def _running_prompts(self) -> list[Request]:
        running = [chunk.request for chunk in self._batch.running]
        return [r for r in dict.fromkeys((*running, *self._chunks)) if r.status.name == "RUNNING"]

    def _left_partial(self) -> list[Request]:
        return [
            request
            for request in self._running_prompts()
            if self._end(request) < request.num_tokens
        ]

    def _has_ended(self, request: Request) -> bool:
        return request.request_id in self._scheduled and self._end(request) >= request.num_tokens

    def _end(self, request: Request) -> int:
        return request.num_computed_tokens + self._scheduled.get(request.request_id, 0)


def _mark_checkpoint(chunk: Chunk) -> None:
    if checkpoint := chunk.attempt.hit.checkpoint:
        mark_shared_boundary(chunk.request, chunk.start, checkpoint)
