"""Reads vLLM's host-memory KV tier without touching it: a look-up there would refresh blocks."""

from bisect import bisect_left
from typing import Any

from .release import Request, Scheduler, offloading_layout


class HostTier:
    def __init__(self, blocks: Any, capacity: int, group: int, block_size: int, hashes: int):
        self.capacity_tokens = capacity
        self._blocks = blocks
        self._key_end = group.to_bytes(4, "big")
        self._block_size = block_size
        self._hashes_per_block = hashes

    @staticmethod
    def of(scheduler: Scheduler) -> "HostTier | None":
        layout = offloading_layout(scheduler)
        return HostTier(*layout) if layout else None

    def hit(self, request: Request, at_most: int) -> int:
        """The tier evicts a prompt from its end, so what it has can be found by bisection."""
        hashes, per_block = request.block_hashes, self._hashes_per_block
        count = min(at_most // self._block_size, len(hashes) // per_block)

        def is_missing(block: int) -> bool:
            return self._blocks.get(hashes[(block + 1) * per_block - 1] + self._key_end) is None

        if not count or is_missing(0):
            return 0
        return bisect_left(range(count), True, key=is_missing) * self._block_size
