"""What the writer and the reader of a recording agree on.

A file is JSON lines: a header, then requests and runs of steps, whose times are microseconds.
Format 2 added a trial's blocks and events, in seconds since 1970, and optional fields of a request.
Format 3 added the sizes of the CUDA graphs, drafts, and a digest of each request's id.
"""

import math
from collections.abc import Mapping
from functools import lru_cache

KIND = "vllm-prefill recording"
FORMAT = 3
FILE_PATTERN = "recording-*.jsonl"
# Of a prefix's id. Among millions of them, a collision is still rare.
ID_BYTES = 6
# Ids are this many tokens apart at a prompt's ends, and twice as far after every so many more.
FINEST_TOKENS = 64
_IDS_PER_DOUBLING = 4
# What the time to a request's first token can go to.
SPENT_ON = {
    "own": "its own prefill",
    "others": "other prompts",
    "kv_room": "waiting for KV room",
    "sequence": "waiting for a free sequence",
    "hold": "held back",
}
# A block counts the gaps between tokens in bins, each about 2% wider than the last.
GAP_BINS_PER_DOUBLING = 32
# A block lasts at least this many mean request times, so that most requests end inside it.
REQUEST_TIMES_IN_A_BLOCK = 6
# Engines hear of each other once a second, so a block must be far longer.
SHORTEST_BLOCK_S = 16
# A trial has at least this many blocks, however slow its requests are. Half as many say nothing.
FEWEST_BLOCKS = 32


def gap_bin(seconds: float) -> int:
    """Bin 0 is a microsecond."""
    return round(GAP_BINS_PER_DOUBLING * math.log2(max(1.0, seconds * 1e6)))


def counted_part(start: float, seconds: float) -> tuple[float, float]:
    """Of a trial's block. The last one's queue clears before it, and its own requests end after."""
    return start + seconds / 4, start + 3 * seconds / 4


def with_the_rest(spent: Mapping[str, float], seconds: float) -> dict[str, float]:
    """The parts that are not zero. What no other part explains went to other requests."""
    parts = {**spent, "others": max(0.0, seconds - sum(spent.values()))}
    return {name: part for name, part in parts.items() if part >= 1e-6}


def split_text(spent_s: Mapping[str, float]) -> str:
    largest_first = sorted(spent_s, key=spent_s.__getitem__, reverse=True)
    return ", ".join(f"{SPENT_ON[name]} {spent_s[name]:.2f} s" for name in largest_first)


def named_blocks(blocks: int, cached_blocks: int, block_tokens: int) -> tuple[int, ...]:
    """After how many of a prompt's whole blocks its prefix gets an id, in the ids' order.

    An id for each block would cost as much as scheduling does. They thin out away from both
    ends, since prompts part near the start, after a system prompt, or near the end, after a
    conversation. The end of the cache hit is named too, as prompts are known to part there.
    """
    ladder = _ladder(blocks, max(1, FINEST_TOKENS // block_tokens))
    return (*ladder, cached_blocks) if 0 < cached_blocks < blocks else ladder


@lru_cache(maxsize=4096)
def _ladder(blocks: int, stride: int) -> tuple[int, ...]:
    named = {1, blocks} if blocks else set()
    while stride <= blocks:
        reach = min(2 * _IDS_PER_DOUBLING * stride, blocks)
        last = blocks // stride * stride
        named.update(range(stride, reach + 1, stride), range(last, blocks - reach, -stride))
        stride *= 2
    return tuple(sorted(named))
