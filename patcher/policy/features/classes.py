"""Requests that differ from the usual: flex work, priorities, and targets of their own."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from ..adaptive.planner import FLEX, MAIN, Adaptive
from ..adaptive.size import MARGIN, Limit, Waiters, size_chunk
from ..adaptive.step_time import SAME, Work
from ..step.admission import ANY_LENGTH, MOST_LOOKED_AT, Admission
from ..step.batch import PrefillBatch
from ..step.queue import Position
from ..step.reasons import Reason
from ..step.stats import StepRecord
from ..targets import asked, is_flex, itl_target_s, ttft_target_s
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import measure_decodes
from ..vllm_view.release import Request, holds_blocks
from ..vllm_view.room import own_blocks
from ..vllm_view.state import Asked, Key, attempt_of, state_of

# Flex work leaves this share of the KV cache and of the sequences free, so that most other
# requests need not wait for a preemption.
_FLEX_HEADROOM = 0.1


class WithShares(Adaptive):
    @cached_property
    def _unusual(self) -> dict[str, Request]:
        """By id. While there is none, no step has to look at each request."""
        return {}

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        if asked(request) != Asked() or self._rank(request) != (0, 0):
            self._unusual[request.request_id] = request
        super().on_queued(request, is_new, now)

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        for name in output.finished_req_ids:
            if name in self._unusual and self._unusual[name].is_finished():
                del self._unusual[name]
        super().on_scheduled(output, step)

    def position(self, request: Request) -> Position:
        position = super().position(request)
        if self._unusual and is_flex(request):
            # Once its KV is being loaded it must be admitted, or it would hold those blocks.
            return Position(position.key, MAIN if request.num_computed_tokens else FLEX)
        return position

    def before_step(self) -> tuple[Collection[Request], list[Request]]:
        usual = super().before_step()
        if not self._may_preempt():
            return usual
        return self._to_pause() if self._unusual else (), self._to_preempt()

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        """At least a block for each request, or `_to_preempt` would end flex work at once."""
        if not is_flex(request) or holds_blocks(request):
            return 0
        requests = len(self._scheduler.running) + batch.num_admitted + 1
        return max(_FLEX_HEADROOM * self._release.pool.num_gpu_blocks, requests)

    def _rank(self, request: Request) -> tuple[int, int]:
        return is_flex(request), super()._rank(request)[1]

    def _set_times(self, request: Request) -> None:
        """A prompt moves by as much as its own target differs from the usual, if it can meet it."""
        super()._set_times(request)
        state = state_of(request)
        if asked(request).ttft_ms:
            wait, own_s = state.wait, ttft_target_s(request, self.config)
            shift_s = own_s - (self.config.target_ttft_ms / 1000 or wait.deadline - wait.since)
            if own_s > self._price.of(*wait.came_with):
                wait.start, wait.deadline = wait.start + shift_s, wait.deadline + shift_s

    def _time_left_s(self, request: Request, work_s: float) -> float:
        """Steps hurry for a target only while it can still be met."""
        usual_s = super()._time_left_s(request, work_s)
        if not (self._unusual or self.config.target_ttft_ms):
            return usual_s
        left_s = state_of(request).arrived + ttft_target_s(request, self.config) - self.now
        return left_s / SAME if work_s < left_s < usual_s else usual_s

    def _admit_next(
        self, batch: PrefillBatch, admission: Admission, before: Key | None
    ) -> Chunk | None:
        """Flex work starts where nothing else was admitted or left waiting, and enough is free."""
        if (admitted := super()._admit_next(batch, admission, before)) or not self._unusual:
            return admitted
        is_alone = not batch.blocked and all(is_flex(chunk.request) for chunk in batch.chunks)
        if self.queue.lanes[FLEX] and is_alone and batch.free_share() > _FLEX_HEADROOM:
            return admission.admit_next((0, ANY_LENGTH, ANY_LENGTH), before)
        return None

    def _waiters(self, chunk: Chunk, batch: PrefillBatch) -> Waiters:
        waiters = super()._waiters(chunk, batch)
        if not self._unusual:
            return waiters
        decoding = [r for r in self._scheduler.running if not r.is_prefill_chunk]
        targets = self._targets_s([*decoding, *batch.starting], chunk.request)
        target_s = min(targets, default=math.inf if waiters.decodes else waiters.target_s)
        return waiters._replace(decodes=len(targets), target_s=target_s)

    def _size(self, chunk: Chunk, batch: PrefillBatch, work: Work, limits: dict[Any, Limit]) -> int:
        # Flex work that others wait for has their urgency, and so their steps.
        if not (self._unusual and self._key_of(chunk)[0][0]):
            return super()._size(chunk, batch, work, limits)
        if any(c.num_new_tokens and not is_flex(c.request) for c in batch.chunks):
            return 0
        others = self._waiters(chunk, batch)
        if others.decodes and others.target_s < math.inf:
            limit = Limit((1 - MARGIN) * others.target_s, is_firm=True)
        else:
            # As for one prompt beside the decodes, so that whoever comes next waits little.
            alone = Waiters(batch.decodes.requests, 1, self._target_s, others.fills)
            limit = self._limit(chunk, batch, alone)
        return size_chunk(self._model, chunk, batch.budget, work, limit)

    def _ends_the_step(self, chunk: Chunk, batch: PrefillBatch) -> bool:
        if not is_flex(chunk.request):
            return super()._ends_the_step(chunk, batch)
        if has_ended := not self.queue.lanes[MAIN] and super()._ends_the_step(chunk, batch):
            batch.shortage = Reason.FLEX
        return has_ended

    def _targets_s(self, requests: Iterable[Request], beside: Request) -> list[float]:
        """Of those that a chunk of `beside` must not slow: no lower rank, and no flex work."""
        own = self._rank(beside)
        kept = (r for r in requests if not is_flex(r) and self._rank(r) <= own)
        return [itl_target_s(request, self.config) / self._stages for request in kept]

    def _to_pause(self) -> Collection[Request]:
        """Flex decodes: all beside another's prompt, and else those that do not fit the target."""
        running, last = self._scheduler.running, self._last_step
        flex = [r for r in running if is_flex(r) and not r.is_prefill_chunk]
        others = [r for r in running if not is_flex(r)] if flex else []
        # A drain admits nobody until flex work has ended, so that must not wait for the queue.
        is_open = self._release.takes_new_requests()
        can_start = is_open and self.queue.lanes[MAIN] and not (last and last.blocked)
        if can_start or any(r.is_prefill_chunk for r in others):
            return set(flex)
        if not others:
            return ()
        seconds = min(self._targets_s(others, flex[0]), default=math.inf)
        decodes, paused = measure_decodes(self._scheduler), set()
        for request in reversed(flex):
            if self._model.predict(Work(decodes)) <= seconds:
                break
            paused.add(request)
            decodes = decodes._replace(
                tokens=max(0, decodes.tokens - 1 - self._scheduler.num_spec_tokens),
                context=max(0, decodes.context - request.num_computed_tokens),
            )
        return paused

    def _may_preempt(self) -> bool:
        return bool(self._unusual)

    def _to_preempt(self) -> list[Request]:
        running, last = self._scheduler.running, self._last_step
        if last and last.blocked and self._release.takes_new_requests():
            lacks_sequence = last.closed is Reason.SEQUENCES
            if victims := self._in_the_way(last.blocked, lacks_sequence):
                return victims
        # Before vLLM runs out of blocks and chooses for itself.
        is_short = self._release.pool.get_num_free_blocks() < len(running)
        flex = list(filter(is_flex, running)) if is_short else []
        return flex[-1:] if len(flex) < len(running) else []

    def _in_the_way(self, blocked: Sequence[Request], lacks_sequence: bool) -> list[Request]:
        """Those whose sequence or KV room the last step's first blocked request outranks."""
        first, rank = blocked[0], self._rank
        if not self._unusual or first not in self.queue:
            return []
        lower = [r for r in self._scheduler.running if rank(r) > rank(first)]
        lower.sort(key=lambda r: (rank(r), state_of(r).arrived), reverse=True)
        # Only flex work also gives up its room. Any other victim would come straight back.
        flex = list(filter(is_flex, lower))
        if not lacks_sequence:
            return [] if is_flex(first) else self._enough_room(first, flex) or flex
        behind = (r for _, r in self.queue.lanes[MAIN][:MOST_LOOKED_AT] if r is not first)
        takers = (r for r in (first, *behind) if flex or not attempt_of(r).lacked_blocks)
        return [low for high, low in zip(takers, lower, strict=False) if rank(high) < rank(low)]

    def _enough_room(self, first: Request, yielding: Iterable[Request]) -> list[Request]:
        """As few of those as make room for it, and none if all would not.

        Where that was too little they came straight back, so each try takes twice as many.
        """
        attempt, victims = attempt_of(first), []
        missing = attempt.lacked_blocks - self._release.pool.get_num_free_blocks()
        for request in yielding:
            victims.append(request)
            missing -= own_blocks(self._scheduler, request)
            if missing <= 0 and len(victims) >> attempt.rooms_made:
                attempt.rooms_made = len(victims).bit_length()
                return victims
        return []
