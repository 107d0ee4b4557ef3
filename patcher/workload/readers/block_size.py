"""Infer how many tokens a Mooncake `hash_ids` entry stands for."""

from patcher.workload.limits import MAX_TOKENS
from patcher.workload.readers.fields import RowError

_MOONCAKE_BLOCK = 512
_USUAL_BLOCKS = [_MOONCAKE_BLOCK, *(2**power for power in range(21))]


class BlockSizes:
    """The sizes that fit every row so far, whether or not a last, partial block has an id."""

    def __init__(self, given: int | None) -> None:
        self._given = given
        self._with_partial = self._whole_only = range(1, MAX_TOKENS + 1)

    def add(self, tokens: int, ids: int) -> None:
        if self._given:
            if (ids - 1) * self._given >= tokens:
                raise RowError(
                    f"hash_ids: {ids} blocks of {self._given} are too many for {tokens} tokens"
                )
            return
        largest = (tokens - 1) // (ids - 1) if ids > 1 else MAX_TOKENS
        self._with_partial = _narrowed(self._with_partial, -(-tokens // ids), largest)
        self._whole_only = _narrowed(self._whole_only, tokens // (ids + 1) + 1, tokens // ids)
        if not self._with_partial and not self._whole_only:
            raise RowError(
                f"hash_ids: no block size fits both {ids} ids for {tokens} tokens and the rows "
                "above; if the ids cover only the start of each prompt, pass --trace-block-size"
            )

    def best(self) -> int:
        if self._given:
            return self._given
        fitting = [sizes for sizes in (self._with_partial, self._whole_only) if sizes]
        usual = (size for size in _USUAL_BLOCKS for sizes in fitting if size in sizes)
        return next(usual, fitting[0][0])


def _narrowed(sizes: range, smallest: int, largest: int) -> range:
    if smallest <= sizes.start and sizes.stop <= largest + 1:
        return sizes
    return range(max(sizes.start, smallest), min(sizes.stop, largest + 1))
