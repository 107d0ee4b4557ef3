"""The shapes of decode batches, and the limits that a server puts on them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from patcher.errors import UserError

Shape = tuple[int, int]
"""A batch size, and the KV blocks of all its sequences together. A bucket is a warmed shape."""
Demand = Mapping[Shape, float]
"""How often each shape runs."""

DEFAULT_BLOCK_SIZE = 128
# A block in a shared prefix counts once for each sequence, so a batch can name more blocks
# than the cache has. This is the plugin's own allowance for that.
KV_SHARING = 3


@dataclass(frozen=True)
class Limits:
    model_length: int
    sequences: int
    budget: int
    block_size: int = DEFAULT_BLOCK_SIZE
    kv_tokens: int | None = None
    """None where the size of the cache is not known."""

    def __post_init__(self) -> None:
        if min(self.model_length, self.budget) < 2:
            raise UserError("prompt buckets need a model length and a budget of 2 tokens or more")
        if self.kv_tokens is not None and self.kv_tokens < self.model_length:
            raise UserError(
                f"a KV cache of {self.kv_tokens} tokens cannot hold one sequence of the model "
                f"length, {self.model_length}; correct one of them"
            )

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def most_blocks(self, batch_size: int) -> int:
        """The worst case for a batch of this size."""
        most = batch_size * self.blocks(self.model_length)
        if self.kv_tokens is not None:
            most = min(most, KV_SHARING * self.blocks(self.kv_tokens))
        return max(most, batch_size)

    def __str__(self) -> str:
        cache = "of any size" if self.kv_tokens is None else f"of {self.kv_tokens} tokens"
        return (
            f"MAX_MODEL_LEN={self.model_length}, MAX_NUM_SEQS={self.sequences}, "
            f"MAX_NUM_BATCHED_TOKENS={self.budget}, blocks of {self.block_size} tokens "
            f"and a KV cache {cache}"
        )


def by_batch_size(buckets: Iterable[Shape]) -> dict[int, list[int]]:
    """The block counts of each batch size, all in ascending order."""
    rows = defaultdict(list)
    for batch_size, blocks in sorted(set(buckets)):
        rows[batch_size].append(blocks)
    return dict(rows)


def doublings(start: int, stop: int) -> list[int]:
    """`start`, twice that and so on while below `stop`, and then `stop`."""
    values = []
    while start < stop:
        values.append(start)
        start *= 2
    return [*values, stop]


def overflow_buckets(limits: Limits, covered: int) -> list[Shape]:
    """Buckets from `covered` blocks up to the worst case.

    The largest batch size is enough: the plugin moves a batch up until its blocks fit.
    """
    worst = max(limits.most_blocks(limits.sequences), covered)
    return [
        (limits.sequences, blocks)
        for blocks in doublings(max(2 * covered, limits.sequences), worst)
    ]
