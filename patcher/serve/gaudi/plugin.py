"""Models of what vllm-gaudi does, with contiguous paged attention off.

They follow vllm_gaudi/extension/bucketing/ at commit 091bbad of
https://github.com/vllm-project/vllm-gaudi.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from math import ceil, log2

from patcher.serve.gaudi.shapes import KV_SHARING, Limits, Shape, doublings


def find_bucket(rows: Mapping[int, Sequence[int]], shape: Shape) -> Shape | None:
    """The smallest batch size that has room for the blocks, and its smallest such bucket.

    `rows` is from `by_batch_size`. None means that the plugin compiles a graph while serving.
    """
    batch_size, blocks = shape
    for size, row in rows.items():
        if size >= batch_size and row[-1] >= blocks:
            return size, row[bisect_left(row, blocks)]
    return None


def exponential_default(limits: Limits, kv_blocks: int) -> list[Shape]:
    """The decode buckets that the plugin makes when it is given no setting."""
    sequences = limits.sequences
    most = min(sequences * limits.blocks(limits.model_length), KV_SHARING * kv_blocks)
    batch_sizes = {1, *geometric(2, sequences, ceil(log2(sequences)) + 1)}
    blocks = {1, *geometric(sequences, most, ceil(log2(most)) + 1)}
    return _crossed(batch_sizes, blocks, limits)


def single_range(
    batch_sizes: Iterable[int], minimum: int, step: int, maximum: int, limits: Limits
) -> list[Shape]:
    """The linear strategy's buckets for VLLM_DECODE_BLOCK_BUCKET_MIN, _STEP and _MAX."""
    blocks = [*doublings(minimum, step), *range(step, maximum + 1, step)]
    return _crossed(batch_sizes, [n for n in blocks if minimum <= n <= maximum], limits)


def geometric(unit: int, maximum: int, points: int) -> list[int]:
    """Up to `points` multiples of `unit`, in a constant ratio from `unit` to `maximum`."""
    exponents = (1 / (points - 1) * point for point in range(points - 1))
    rounded = (unit * ceil(unit * (maximum / unit) ** exponent / unit) for exponent in exponents)
    return sorted({maximum, *(value for value in rounded if value < maximum)})


def _crossed(batch_sizes: Iterable[int], blocks: Iterable[int], limits: Limits) -> list[Shape]:
    longest = limits.blocks(limits.model_length)
    return sorted(
        {(size, min(n, size * longest)) for size in batch_sizes for n in blocks if n >= size}
    )
