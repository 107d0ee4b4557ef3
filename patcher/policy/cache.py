"""Questions to vLLM's KV cache that change nothing in it, its hit metrics included."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any

from .claims import drafter_lookahead
from .ticket import Request, Scheduler, ticket_of

_ONLY_GROUP = [0]


class CacheView:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._manager = manager = scheduler.kv_cache_manager
        self._pool = manager.block_pool
        self._hash_size: int = self._pool.hash_block_size
        groups = manager.coordinator.single_type_managers
        # With full attention alone, a block is readable from the step that computes it, and
        # a cached block implies its predecessors, so a hit can be found by bisection.
        self.is_plain: bool = (
            len(groups) == 1
            and type(groups[0]).__name__ == "FullAttentionManager"
            and groups[0].block_size == self._hash_size
            and not drafter_lookahead(scheduler)
        )
        # Releases differ in what they take.
        count = manager.coordinator.get_num_blocks_to_allocate
        self._count_parameters = frozenset(inspect.signature(count).parameters)
        # Hashes of the blocks that this step's finishing prompts will cache.
        self._expected: set[Any] = set()

    def look_up(self, request: Request) -> bool:
        """Updates the ticket's expected hit. True if that changed it."""
        ticket = ticket_of(request)
        if request.num_computed_tokens:
            estimate = request.num_computed_tokens
        elif self.is_plain:
            last = ticket.estimate // self._hash_size
            estimate = self._count_blocks(request, self._is_cached, last) * self._hash_size
        else:
            estimate = self._find_hit(request)[1] if self._readable(request) else 0
        # While the cache stands still, keep what vLLM's own look-up last found.
        if estimate == ticket.estimate:
            return False
        ticket.estimate = ticket.cached = estimate
        return True

    def expect(self, request: Request, start: int) -> None:
        if self.is_plain:
            self._expected.update(request.block_hashes[start // self._hash_size :])

    def forget_expected(self) -> None:
        self._expected.clear()

    def shared_prefix(self, request: Request, other: Request, beyond: int) -> int:
        """How much of `other` the request could read from the cache; 0 unless past `beyond`."""
        mine, theirs = request.block_hashes, other.block_hashes
        first = beyond // self._hash_size
        count = min(self._readable(request) // self._hash_size, len(mine), len(theirs))
        if first >= count or mine[first] != theirs[first]:
            return 0
        # Each hash covers everything before it, so two prompts differ from one point on.
        blocks = bisect_left(range(count), True, first, key=lambda i: mine[i] != theirs[i])
        tokens = blocks * self._hash_size
        tokens -= tokens % self._scheduler.block_size
        return tokens if tokens > beyond else 0

    def room(self, prefilling: Iterable[Request]) -> int:
        """Free blocks, less what the running prefills still need."""
        reserved = sum(map(self._scheduler._request_remaining_blocks, prefilling))
        watermark = self._manager.watermark_blocks if self._scheduler.running else 0
        return int(self._pool.get_num_free_blocks() - watermark - reserved)

    def blocks_needed(self, request: Request) -> int:
        """Free blocks that the whole prompt takes. A hit saves only blocks already in use."""
        ticket = ticket_of(request)
        needed: int = self._scheduler._request_remaining_blocks(request) + ticket.kv_margin
        if request.num_computed_tokens or ticket.estimate <= 0:
            return needed
        if self.is_plain:
            hit = ticket.estimate // self._hash_size
            return needed - self._count_blocks(request, self._is_in_use, hit)
        return self._blocks_needed_after_hit(request) + ticket.kv_margin

    def _blocks_needed_after_hit(self, request: Request) -> int:
        blocks, hit = self._find_hit(request)[:2]
        arguments = {
            "request_id": request.request_id,
            "num_tokens": request.num_tokens,
            "num_tokens_main_model": request.num_tokens,
            "new_computed_blocks": blocks,
            "num_encoder_tokens": 0,
            "total_computed_tokens": hit,
            "num_local_computed_tokens": hit,
            "apply_admission_cap": True,
            "prefill_end": max(request.num_prompt_tokens, request.num_tokens - 1),
        }
        count = self._manager.coordinator.get_num_blocks_to_allocate
        return int(count(**{k: v for k, v in arguments.items() if k in self._count_parameters}))

    def _readable(self, request: Request) -> int:
        """The longest hit the request may take. Its last token is always computed."""
        if not self._manager.enable_caching or getattr(request, "skip_reading_prefix_cache", False):
            return 0
        limit = getattr(request, "prefix_cache_hit_limit", None)
        return int(request.num_tokens - 1 if limit is None else min(limit, request.num_tokens - 1))

    def _find_hit(self, request: Request) -> Any:
        coordinator = self._manager.coordinator
        return coordinator.find_longest_cache_hit(request.block_hashes, self._readable(request))

    def _count_blocks(self, request: Request, test: Callable[[Any], bool], guess: int) -> int:
        """How many leading blocks pass the test. The guess is usually right."""
        hashes = request.block_hashes
        count = min(self._readable(request) // self._hash_size, len(hashes))
        if 0 < guess <= count and test(hashes[guess - 1]):
            if guess == count or not test(hashes[guess]):
                return guess
        elif not count or not test(hashes[0]):
            return 0
        return bisect_left(hashes, True, 1, count, key=lambda block_hash: not test(block_hash))

    def _is_cached(self, block_hash: Any) -> bool:
        return block_hash in self._expected or bool(
            self._pool.get_cached_block(block_hash, _ONLY_GROUP)
        )

    def _is_in_use(self, block_hash: Any) -> bool:
        blocks = self._pool.get_cached_block(block_hash, _ONLY_GROUP)
        return block_hash in self._expected or bool(blocks and blocks[0].ref_cnt)
