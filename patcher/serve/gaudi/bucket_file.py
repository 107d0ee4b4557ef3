"""The file that the plugin reads through VLLM_BUCKETING_FROM_FILE."""

import re
from collections.abc import Sequence
from itertools import pairwise
from math import ceil, log2

from patcher.serve.gaudi.plugin import geometric
from patcher.serve.gaudi.shapes import Limits, Shape, by_batch_size, doublings

_TITLE = "# vllm-prefill buckets, format 1. Each line is (batch size, query, KV blocks)."
_LIMITS = re.compile(
    r"# For MAX_MODEL_LEN=(\d{1,18}), MAX_NUM_SEQS=(\d{1,18}), "
    r"MAX_NUM_BATCHED_TOKENS=(\d{1,18}), blocks of (\d{1,18}) "
)


def prompt_grid(limits: Limits) -> tuple[list[int], list[int]]:
    """Query lengths and cached blocks, about as dense as the default that the file replaces."""
    # The plugin drops a bucket whose query or context is beyond these.
    longest = min(limits.budget, limits.model_length)
    most_context = limits.blocks(limits.model_length - 1)
    queries = geometric(limits.block_size, longest, ceil(log2(longest)))
    contexts = doublings(2, most_context)
    return [query for query in queries if query > 1], [0, *contexts]  # 1 would mean decode


def prompt_graphs(limits: Limits) -> int:
    queries, contexts = prompt_grid(limits)
    return len(queries) * len(contexts)


def file_lines(decode: Sequence[Shape], limits: Limits) -> list[str]:
    """The plugin takes no comment after a bucket, and no bucket over several lines."""
    queries, contexts = prompt_grid(limits)
    return [
        _TITLE,
        f"# For {limits}.",
        "# Run with VLLM_CONTIGUOUS_PA=false.",
        f"# Prompt graphs: {prompt_graphs(limits)}",
        f"(1, {queries}, {contexts})",
        f"# Decode graphs: {len(decode)}",
        *(
            f"({batch_size}, 1, {item})"
            for batch_size, blocks in by_batch_size(decode).items()
            for item in _items(blocks)
        ),
    ]


def stated_limits(lines: Sequence[str]) -> Limits | None:
    """What a file of `file_lines` was made for, less the KV cache. None for any other file."""
    if len(lines) > 1 and lines[0] == _TITLE and (match := _LIMITS.match(lines[1])):
        length, sequences, budget, block_size = map(int, match.groups())
        return Limits(length, sequences, budget, block_size)
    return None


def _items(blocks: list[int]) -> list[str]:
    """An evenly spaced start as a range, and the rest as a list."""
    gaps = [after - before for before, after in pairwise(blocks)]
    even = next((i for i, gap in enumerate(gaps) if gap != gaps[0]), len(gaps)) + 1
    if even < 4:
        return [str(blocks)]
    start = f"range({blocks[0]}, {blocks[even - 1] + 1}, {gaps[0]})"
    return [start, str(blocks[even:])] if blocks[even:] else [start]
