"""Cache hits and shared prefixes. No question here counts in vLLM's hit metrics."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from .chunk import Chunk
from .host_tier import HostTier
from .release import Release, Request, Scheduler, longest_readable_hit
from .state import Key, attempt_of

# Tokens between the recurrent states that are kept. Stock's chunks on a large GPU leave as many.
_STATES_APART = 8192


class PrefixCache:
    def __init__(self, scheduler: Scheduler, release: Release) -> None:
        self._scheduler = scheduler
        self._release = release
        self._manager = manager = scheduler.kv_cache_manager
        self._pool = manager.block_pool
        self._hash_size = release.hash_size
        groups = manager.coordinator.single_type_managers
        # With full attention alone, a block is readable from the step that computes it, and
        # a cached block implies its predecessors, so a hit can be found by bisection.
        self.is_plain: bool = (
            len(groups) == 1
            and type(groups[0]).__name__ == "FullAttentionManager"
            and groups[0].block_size == self._hash_size
            and not release.lookahead
        )
        self.tier = HostTier.of(scheduler)
        # A full-attention group whose blocks can be found by the request's own hashes.
        self._attention = [
            group
            for group in release.attention_groups
            if groups[group].block_size == self._hash_size
        ][:1]
        self._cuts_at_junctions = self._attention and scheduler.need_mamba_block_aligned_split
        self._state_groups = release.groups_of_every_state if self._attention else []
        # Hashes of the blocks that this step's finishing prompts will cache.
        self._expected: set[bytes] = set()

    def look_up(self, request: Request) -> bool:
        """Updates the request's expected hit. True if that changed what it has left."""
        hit = attempt_of(request).hit
        if request.num_computed_tokens:
            found = request.num_computed_tokens
        elif self.is_plain:
            last = hit.looked_up // self._hash_size
            found = self._count_blocks(request, self._is_cached, last) * self._hash_size
        else:
            found = self._find_hit(request)[1] if self._readable(request) else 0
        # While the cache stands still, keep what vLLM's own look-up last found.
        if found == hit.looked_up and hit.of_tokens == request.num_tokens:
            return False
        hit.of_tokens = request.num_tokens
        hit.looked_up = hit.cached = found
        if self._release.is_remote(request):
            hit.cached = request.num_tokens - 1
        elif self.tier and not request.num_computed_tokens:
            hit.cached = max(found, self.tier.hit(request, self._readable(request)))
        elif hit.stored and not request.num_computed_tokens:
            hit.cached = max(found, hit.stored)
        return True

    def correct(self, request: Request, cached: int) -> None:
        """Takes the result of vLLM's own look-up."""
        hit = attempt_of(request).hit
        hit.cached = cached
        hit.stored = cached if cached > hit.looked_up else 0

    def may_be_stored(self, request: Request) -> bool:
        """Whether only a KV connector can say how much of the prompt it has, and has not yet."""
        if self._scheduler.connector is None or self.tier or request.num_computed_tokens:
            return False
        # Between a prefill and a decode node, the connector's look-up begins the hand-over.
        transfer = request.kv_transfer_params or {}
        is_split = transfer.get("do_remote_prefill") or transfer.get("do_remote_decode")
        return (
            attempt_of(request).hit.stored is None and not is_split and self._readable(request) > 0
        )

    def ask_connector(self, request: Request) -> None:
        """Makes the call that vLLM makes before each attempt to start a prompt.

        By its contract it may be repeated, and has no side effects. But some connectors pin or
        fetch what they find, so the policy asks until it has one answer, and never again.
        """
        hit = attempt_of(request).hit
        local = max(0, hit.looked_up - hit.looked_up % self._scheduler.block_size)
        tokens, _ = self._scheduler.connector.get_num_new_matched_tokens(request, local)
        if tokens is not None:
            hit.stored = min(local + tokens, self._readable(request)) if tokens else 0
            hit.cached = max(hit.cached, hit.stored)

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

    def keep_checkpoint(self, chunk: Chunk, position: int) -> None:
        """Makes the prefix up to `position` readable by others once it is computed."""
        if self.is_plain or chunk.start + chunk.num_new_tokens > position:
            return
        hit = chunk.attempt.hit
        if not chunk.start < hit.checkpoint < position:
            hit.checkpoint = position
        if self._scheduler.need_mamba_block_aligned_split:  # state exists only where a chunk ended
            chunk.usable = min(chunk.usable, position - chunk.start)

    def keep_junction(self, chunk: Chunk) -> None:
        """Ends a chunk where a prompt leaves a cached one, as vLLM does to keep that state."""
        if self._cuts_at_junctions and not chunk.request.num_computed_tokens:
            junction = self._count_blocks(chunk.request, self._is_cached, 0) * self._hash_size
            if junction > chunk.start:
                self.keep_checkpoint(chunk, junction)

    def drop_needless_state(self, chunk: Chunk) -> None:
        """Uncaches the recurrent state at the end of a chunk that only the policy cut there.

        Each takes a block, and one for every small chunk would evict other prompts. As many
        stay as stock's chunks would leave.
        """
        request = chunk.request
        end = request.num_computed_tokens
        if not self._state_groups or end != chunk.start + chunk.num_new_tokens:
            return
        if (
            chunk.num_new_tokens < chunk.usable
            and end // _STATES_APART == chunk.start // _STATES_APART
        ):
            for group in self._state_groups:
                if end % group.block_size == 0:
                    block = group.req_to_blocks[request.request_id][end // group.block_size - 1]
                    self._pool.evict_blocks({block.block_id})

    def wait_for(self, chunk: Chunk, position: int, key: Key) -> None:
        """A request with this key needs the prompt up to `position`, so that much is as urgent."""
        self.keep_checkpoint(chunk, position)
        hit = chunk.attempt.hit
        hit.awaited_by = min(key, hit.awaited_by) if chunk.start < hit.awaited_until else key
        hit.awaited_until = max(position, hit.awaited_until)

    def blocks_needed(self, request: Request) -> int:
        """Free blocks that the whole prompt takes. A hit saves only blocks already in use."""
        found = attempt_of(request).hit.looked_up
        if request.num_computed_tokens or found <= 0:
            return self._scheduler._request_remaining_blocks(request)
        if not self.is_plain:
            return self._release.blocks_after_hit(request, *self._find_hit(request)[:2])
        in_use = self._count_blocks(request, self._is_in_use, found // self._hash_size)
        return self._scheduler._request_remaining_blocks(request) - in_use

    def _readable(self, request: Request) -> int:
        if not self._manager.enable_caching:
            return 0
        return max(0, longest_readable_hit(request) - (self._release.chunk_alignment > 1))

    def _find_hit(self, request: Request) -> Any:
        coordinator = self._manager.coordinator
        return coordinator.find_longest_cache_hit(request.block_hashes, self._readable(request))

    def _count_blocks(self, request: Request, test: Callable[[bytes], bool], guess: int) -> int:
        """How many leading blocks pass the test. The guess is usually right."""
        hashes = request.block_hashes
        count = min(self._readable(request) // self._hash_size, len(hashes))
        if 0 < guess <= count and test(hashes[guess - 1]):
            if guess == count or not test(hashes[guess]):
                return guess
        elif not count or not test(hashes[0]):
            return 0
        return bisect_left(hashes, True, 1, count, key=lambda block_hash: not test(block_hash))

    def _is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._expected or bool(
            self._pool.get_cached_block(block_hash, self._attention)
        )

    def _is_in_use(self, block_hash: bytes) -> bool:
        blocks = self._pool.get_cached_block(block_hash, self._attention)
        return block_hash in self._expected or bool(blocks and blocks[0].ref_cnt)
