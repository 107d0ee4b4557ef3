"""Requests that differ from the usual: flex work, priorities, and ITL targets of their own.

A step keeps to the tightest target among the decodes that do not rank below its prompt. Flex work
ranks last, takes only the time and room that others leave, and gives both up when they are needed.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from ..adaptive.feature import Feature
from ..adaptive.planner import FLEX, MAIN, Adaptive
from ..adaptive.preemption import enough_room
from ..adaptive.size import MARGIN, NO_TIME, Limit, Waiters
from ..adaptive.step_time import Work
from ..step.admission import ANY_LENGTH, MOST_LOOKED_AT, Admission
from ..step.batch import PrefillBatch
from ..step.queue import Position
from ..step.reasons import Reason
from ..step.stats import StepRecord
from ..targets import asked, is_flex, itl_target_s
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import measure_decodes
from ..vllm_view.release import Request, has_blocks
from ..vllm_view.state import Asked, Key, Rank, attempt_of, state_of

# Flex work leaves this share of the KV cache and of the sequences free, so that most other
# requests need not wait for a preemption.
_FLEX_HEADROOM = 0.1
# Requests with the same priority that ask for the same are counted together.
_Groups = Counter[tuple[int, Asked]]
_GROUP = attrgetter("priority", "prefill_state.asked")


class Classes(Feature):
    def __init__(self, planner: Adaptive) -> None:
        self._planner, self._scheduler, self._release = planner, planner.scheduler, planner.release
        # By id. While there is no unusual request, no step has to look at each running one.
        self._unusual: dict[str, Request] = {}
        self._flex: set[Request] = set()
        self._decoding: _Groups | None = None

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        if asked(request) != Asked() or self._class_of(request) != (False, 0):
            self._forget(request.request_id)  # A client may send an id again.
            self._unusual[request.request_id] = request
            if is_flex(request):
                self._flex.add(request)

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        self._decoding = None
        for request_id in output.finished_req_ids:
            self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        if request_id in self._unusual and self._unusual[request_id].is_finished():
            self._flex.discard(self._unusual.pop(request_id))

    def rank(self, request: Request, rank: Rank) -> Rank:
        return self._class_of(request)

    def _class_of(self, request: Request) -> tuple[bool, int]:
        return is_flex(request), request.priority if self._planner.config.by_priority else 0

    def position(self, request: Request, position: Position) -> Position:
        if request not in self._flex:
            return position
        # A prompt whose KV is loaded from elsewhere has blocks here or there, and must not wait.
        is_loaded = request.num_computed_tokens or self._release.is_remote(request)
        return Position(position.key, MAIN if is_loaded else FLEX)

    def to_pause(self) -> Collection[Request]:
        """Flex decodes: all of them beside another's prompt, or those that break others' target."""
        planner, running = self._planner, self._scheduler.running
        flex = list(filter(self._flex.__contains__, running)) if self._flex else []
        if not (flex := [request for request in flex if not request.is_prefill_chunk]):
            return ()
        is_blocked = planner.last_step and planner.last_step.blocked
        # A drain admits nobody until flex work has ended, so that must not wait for the queue.
        can_start = self._release.takes_new_requests() and planner.queue.lanes[MAIN]
        prefilling = {request for request in running if request.is_prefill_chunk}
        if (can_start and not is_blocked) or prefilling - self._flex:
            return flex
        _, target_s = self._slowed_by(flex[0], self._decoding_groups())
        if target_s == math.inf:
            return ()
        decodes, paused = measure_decodes(self._scheduler), []
        while flex and planner.model.predict(Work(decodes)) > target_s:
            paused.append(request := flex.pop())
            decodes = decodes._replace(
                tokens=max(0, decodes.tokens - 1 - self._scheduler.num_spec_tokens),
                context=max(0, decodes.context - request.num_computed_tokens),
            )
        return paused

    def in_the_way(self, blocked: Sequence[Request], lacks_sequence: bool) -> list[Request]:
        first, class_of, queue = blocked[0], self._class_of, self._planner.queue
        if not self._unusual or first not in queue:
            return []
        running, own = self._scheduler.running, class_of(first)
        if not self._planner.config.by_priority:
            running = list(filter(self._flex.__contains__, running))
        lower = [r for r in running if class_of(r) > own]
        lower.sort(key=lambda r: (class_of(r), state_of(r).arrived), reverse=True)
        # Only flex work also gives up KV room. Any other victim would come straight back for it.
        flex = list(filter(is_flex, lower))
        if not lacks_sequence:
            return [] if is_flex(first) else enough_room(self._scheduler, first, flex) or flex
        behind = (r for _, r in queue.lanes[MAIN][:MOST_LOOKED_AT] if r is not first)
        takers = (r for r in (first, *behind) if flex or not attempt_of(r).lacked_blocks)
        pairs = zip(takers, lower, strict=False)
        return [victim for taker, victim in pairs if class_of(taker) < class_of(victim)]

    def to_preempt(self) -> list[Request]:
        """The newest flex request, before vLLM runs out of blocks and chooses for itself."""
        running = self._scheduler.running
        if not self._flex or self._release.pool.get_num_free_blocks() >= len(running):
            return []
        flex = list(filter(self._flex.__contains__, running))
        return flex[-1:] if len(flex) < len(running) else []

    def before_plan(self, batch: PrefillBatch) -> None:
        self._decoding = None

    def admit_more(
        self, batch: PrefillBatch, admission: Admission, before: Key | None
    ) -> Chunk | None:
        """Flex work starts where no other prompt runs or is left waiting, and enough is free."""
        if not self._planner.queue.lanes[FLEX] or batch.blocked:
            return None
        is_alone = all(is_flex(chunk.request) for chunk in batch.chunks)
        if is_alone and batch.free_share() > _FLEX_HEADROOM:
            return admission.admit_next((0, ANY_LENGTH, ANY_LENGTH), before)
        return None

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        """At least a block for each request, or `to_preempt` would end flex work at once."""
        if request not in self._flex or has_blocks(request):
            return 0
        requests = len(self._scheduler.running) + batch.num_admitted + 1
        return max(_FLEX_HEADROOM * self._release.pool.num_gpu_blocks, requests)

    def waiters(self, chunk: Chunk, batch: PrefillBatch, waiters: Waiters) -> Waiters:
        if not self._unusual:
            return waiters
        starting = Counter(map(_GROUP, batch.starting))
        count, target_s = self._slowed_by(chunk.request, self._decoding_groups(), starting)
        if not (count or waiters.decodes):
            target_s = waiters.target_s
        return waiters._replace(decodes=count, target_s=target_s)

    def own_limit(self, chunk: Chunk, batch: PrefillBatch, waiters: Waiters) -> Limit | None:
        planner = self._planner
        # Flex work whose prefix others wait for has their rank, and so their steps.
        if not (self._flex and planner.key_of_chunk(chunk)[0][0]):
            return None
        if any(c.num_new_tokens and not is_flex(c.request) for c in batch.chunks):
            return NO_TIME
        if waiters.decodes and waiters.target_s < math.inf:
            return Limit((1 - MARGIN) * waiters.target_s, is_firm=True)
        # As for one prompt that is in no hurry, so that whoever comes next waits little.
        decodes = batch.decodes.requests
        alone = Waiters(waiters.beside, decodes, 1, planner.target_s, waiters.fills)
        return planner.limit(chunk, batch, alone)

    def after_cut(self, chunk: Chunk, reason: Reason | None) -> Reason | None:
        if chunk.request not in self._flex:
            return reason
        return None if self._planner.queue.lanes[MAIN] else Reason.FLEX

    def itl_target_s(self, usual_s: float) -> float:
        if not self._unusual:
            return usual_s
        return self._tightest_s(own for _, own in self._decoding_groups())

    def _decoding_groups(self) -> _Groups:
        """Counted once for each plan, and not for each chunk."""
        if self._decoding is None:
            decoding = [r for r in self._scheduler.running if not r.is_prefill_chunk]
            self._decoding = Counter(map(_GROUP, decoding))
        return self._decoding

    def _slowed_by(self, prompt: Request, *groups: _Groups) -> tuple[int, float]:
        """The number of decodes that do not rank below it, and their tightest target."""
        flex, lowest = self._class_of(prompt)
        is_any_priority = flex or not self._planner.config.by_priority
        kept = [
            (count, own)
            for each in groups
            for (priority, own), count in each.items()
            if not own.flex and (is_any_priority or priority <= lowest)
        ]
        return sum([count for count, _ in kept]), self._tightest_s(own for _, own in kept)

    def _tightest_s(self, asks: Iterable[Asked]) -> float:
        config = self._planner.config
        tightest_s = min([itl_target_s(own, config) for own in asks], default=math.inf)
        return tightest_s / self._release.pipeline_stages
