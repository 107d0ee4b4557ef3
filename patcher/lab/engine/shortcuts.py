"""Spares vLLM's scheduler work whose outcome is known, which is most of a simulation's.

The shortcuts are for a full-attention model.
"""

from bisect import bisect_left
from itertools import permutations
from typing import Any

from vllm.v1.request import RequestStatus

from patcher.lab.engine.core import Batch, Engine
from patcher.lab.engine.executor import SAMPLED_TOKEN

# Beyond this, comparing each pair of them costs more than the steps that are saved.
_MOST_PREFILLS = 16


def is_plain(engine: Engine) -> bool:
    config = engine.scheduler.vllm_config
    return (
        len(engine.scheduler.kv_cache_config.kv_cache_groups) == 1
        and config.speculative_config is None
        and config.parallel_config.pipeline_parallel_size == 1
    )


def skip_bookkeeping_inside_blocks(engine: Engine) -> None:
    """A token in the middle of a block needs no new block, and fills none for the cache."""
    manager, size = engine.scheduler.kv_cache_manager, engine.scheduler.block_size
    allocate, cache, nothing = (
        manager.allocate_slots,
        manager.cache_blocks,
        manager.empty_kv_cache_blocks,
    )
    running = RequestStatus.RUNNING

    def allocate_slots(request: Any, tokens: int, *more: Any, **options: Any) -> Any:
        if (
            tokens == 1
            and request.status is running
            and 1 < request.num_computed_tokens % size < size - 1
            and request.num_computed_tokens < len(blocks[request.request_id]) * size
        ):
            return nothing
        return allocate(request, tokens, *more, **options)

    def cache_blocks(request: Any, tokens: int) -> None:
        if tokens // size != cached.get(request.request_id):
            cache(request, tokens)

    [attention] = manager.coordinator.single_type_managers
    blocks, cached = attention.req_to_blocks, attention.num_cached_block
    manager.allocate_slots, manager.cache_blocks = allocate_slots, cache_blocks


def count_hits_by_bisection(engine: Engine) -> None:
    """Stock's cache-aware window counts the hits of many waiting prompts in every step.

    Prompts are evicted from their ends, so a cached block implies those before it.
    """
    manager, size = engine.scheduler.kv_cache_manager, engine.scheduler.block_size
    last: dict[str, int] = {}

    def is_missing(block_hash: bytes) -> bool:
        return not manager.block_pool.get_cached_block(block_hash, [0])

    def get_num_cached_tokens(request: Any) -> int:
        if request.sampling_params.skip_reading_prefix_cache:
            return 0
        hashes = request.block_hashes
        most = min(len(hashes), (request.num_tokens - 1) // size)
        blocks = last.get(request.request_id, 0)
        is_too_many = blocks and is_missing(hashes[blocks - 1])
        if is_too_many or (blocks < most and not is_missing(hashes[blocks])):
            blocks = last[request.request_id] = bisect_left(hashes, True, 0, most, key=is_missing)
        return int(blocks * size)

    manager.get_num_cached_tokens = get_num_cached_tokens


def sees_every_step(engine: Engine) -> bool:
    """Whether skipping steps may change what a policy or the host tier does later."""
    return bool(engine.policy or engine.scheduler.connector)


def steps_like(engine: Engine, last: Batch) -> int:
    """How many more steps will repeat `last`, if nothing has arrived or ended since it.

    Whoever waited then still waits, as room only shrinks. The step after them must be a real one.
    """
    scheduler = engine.scheduler
    running = scheduler.running
    if not 0 < len(running) == len(last.tokens):
        return 0
    if last.output.preempted_req_ids:  # then nobody who waits was considered
        return 0
    prefills = [request for request in running if request.is_prefill_chunk]
    decodes = len(running) - len(prefills)
    if last.total != decodes + sum(last.tokens[request.request_id] for request in prefills):
        return 0  # a prompt has just ended
    if prefills and engine.policy:  # it sizes each chunk afresh
        return 0
    if len(prefills) > _MOST_PREFILLS or _compute_the_same(prefills, scheduler.block_size):
        return 0
    if len(scheduler.requests) > len(running):
        reorders = getattr(scheduler.scheduler_config, "cache_aware_admission_window", 0)
        # A prefill may cache what a waiting prompt needs, and so make it fit.
        may_fit = prefills and last.total < scheduler.max_num_scheduled_tokens
        if reorders or may_fit or sees_every_step(engine):
            return 0
    if engine.link and engine.link.is_loading:
        return 0
    free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    room = (free_blocks - len(running)) * scheduler.block_size // last.total
    return int(min(room, *(_steps_left(r, last.tokens[r.request_id]) for r in running)) - 1)


def _compute_the_same(prefills: list[Any], block_size: int) -> bool:
    """Later prompts read the copy of a block that was cached first, so the order then matters."""
    for one, other in permutations(prefills, 2):
        block = one.num_computed_tokens // block_size
        if one.block_hashes[block : block + 1] == other.block_hashes[block : block + 1]:
            return True
    return False


def _steps_left(request: Any, tokens: int) -> int:
    if request.is_prefill_chunk:
        return int((request.num_tokens - request.num_computed_tokens) // tokens)
    return int(request.max_tokens - request.num_output_tokens - 1)


def coast(engine: Engine, last: Batch, steps: int) -> None:
    """Gives every running request that many steps' tokens. The next step allocates their blocks."""
    for request in engine.scheduler.running:
        if not request.is_prefill_chunk:
            request.append_output_token_ids([SAMPLED_TOKEN] * steps)
        request.num_computed_tokens += steps * last.tokens[request.request_id]
    engine.scheduler.current_step += steps
