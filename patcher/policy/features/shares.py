"""What running requests of a lower class or priority give up for higher ones."""

import math
from collections.abc import Collection, Iterable

from ..step.batch import PrefillBatch
from ..vllm_view.release import Release, Request, Scheduler, holds_blocks
from ..config import Config
from ..vllm_view.decodes import measure_decodes
from .holding import MAIN, MOST_LOOKED_AT
from ..step.queue import WaitingQueue
from ..step.reasons import Reason
from ..vllm_view.state import attempt_of, state_of
from ..step.stats import StepRecord
from ..adaptive.step_time import StepTimeModel, Work
from .targets import is_flex, itl_target_s, rank

# Flex work leaves this share of the KV cache and of the sequences free, so that most other
# requests need not wait for a preemption.
_FLEX_HEADROOM = 0.1


def tightest_target_s(requests: Iterable[Request], beside: Request, config: Config) -> float:
    """Of those that a chunk of `beside` must not slow: no lower rank, and no flex work."""
    own = rank(beside, config)
    kept = (r for r in requests if not is_flex(r) and rank(r, config) <= own)
    return min((itl_target_s(request, config) for request in kept), default=math.inf)


def has_room_for_flex(batch: PrefillBatch) -> bool:
    """Nothing else has been admitted or left waiting, and enough stays free for what will come."""
    if batch.blocked or not all(is_flex(chunk.request) for chunk in batch.chunks):
        return False
    return batch.free_share() > _FLEX_HEADROOM


class Classes:
    def __init__(
        self, scheduler: Scheduler, release: Release, model: StepTimeModel, stages: int
    ) -> None:
        self._scheduler = scheduler
        self._release = release
        self._model = model
        self._stages = stages

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        """At least a block for each request, or `to_preempt` would end flex work at once."""
        if not is_flex(request) or holds_blocks(request):
            return 0
        scheduler = self._scheduler
        blocks: int = scheduler.kv_cache_manager.block_pool.num_gpu_blocks
        return max(_FLEX_HEADROOM * blocks, len(scheduler.running) + batch.num_admitted + 1)

    def to_pause(
        self, queue: WaitingQueue, last: StepRecord | None, config: Config
    ) -> Collection[Request]:
        """Flex decodes: all beside another's prompt, and else those that do not fit the target."""
        running = self._scheduler.running
        flex = [r for r in running if is_flex(r) and not r.is_prefill_chunk]
        others = [r for r in running if not is_flex(r)] if flex else []
        # A drain admits nobody until flex work has ended, so that must not wait for the queue.
        is_open = self._release.takes_new_requests()
        can_start = is_open and queue.lanes[MAIN] and not (last and last.blocked)
        if can_start or any(r.is_prefill_chunk for r in others):
            return set(flex)
        if not others:
            return ()
        seconds = tightest_target_s(others, flex[0], config) / self._stages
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

    def to_preempt(
        self, queue: WaitingQueue, last: StepRecord | None, config: Config
    ) -> list[Request]:
        """Those whose sequence or KV room the last step's blocked request outranks."""
        running = self._scheduler.running
        free_blocks = self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        is_open = self._release.takes_new_requests()
        if is_open and last and last.blocked and (first := last.blocked[0]) in queue:
            lower = [r for r in running if rank(r, config) > rank(first, config)]
            lower.sort(key=lambda r: (rank(r, config), state_of(r).arrived), reverse=True)
            if last.closed is Reason.SEQUENCES:
                behind = (r for _, r in queue.lanes[MAIN][:MOST_LOOKED_AT] if r is not first)
                # Only flex work also gives up its room. Any other victim would come straight back.
                frees_room = any(map(is_flex, lower))
                takers = (
                    r for r in (first, *behind) if frees_room or not attempt_of(r).lacked_room
                )
                pairs = zip(takers, lower, strict=False)
                victims = [low for high, low in pairs if rank(high, config) < rank(low, config)]
            else:
                victims = [] if is_flex(first) else self._flex_in_the_way(first, lower, free_blocks)
            if victims:
                return victims
        # Before vLLM runs out of blocks and chooses for itself.
        flex = list(filter(is_flex, running)) if free_blocks < len(running) else []
        return flex[-1:] if len(flex) < len(running) else []

    def _flex_in_the_way(self, first: Request, lower: list[Request], free: int) -> list[Request]:
        missing = first.num_tokens * self._release.blocks_per_token - free
        victims: list[Request] = []
        for request in filter(is_flex, lower):
            if victims and missing <= 0:
                break
            victims.append(request)
            missing -= request.num_computed_tokens * self._release.blocks_per_token
        return victims
