"""How much a set of buckets pads a set of decode batches."""

from collections.abc import Sequence
from dataclasses import dataclass

from patcher.serve.gaudi.plugin import find_bucket
from patcher.serve.gaudi.shapes import Demand, Shape, by_batch_size


@dataclass(frozen=True)
class Padding:
    """The first three leave out the steps that have no bucket, and are None if all are such."""

    blocks: float | None
    """KV blocks of padding for each real one."""
    batch: float | None
    """Sequences of padding for each real one."""
    worst_blocks: float | None
    """The same as `blocks`, for the one step that is padded most."""
    unwarmed: float
    """The share of steps that have no bucket."""


def measure_padding(buckets: Sequence[Shape], demand: Demand) -> Padding:
    rows = by_batch_size(buckets)
    sequences = blocks = extra_sequences = extra_blocks = worst = missed = 0.0
    for shape, steps in demand.items():
        if bucket := find_bucket(rows, shape):
            sequences += steps * shape[0]
            blocks += steps * shape[1]
            extra_sequences += steps * (bucket[0] - shape[0])
            extra_blocks += steps * (bucket[1] - shape[1])
            worst = max(worst, bucket[1] / shape[1] - 1)
        else:
            missed += steps
    if not blocks:
        return Padding(None, None, None, 1.0)
    unwarmed = missed / sum(demand.values())
    return Padding(extra_blocks / blocks, extra_sequences / sequences, worst, unwarmed)
