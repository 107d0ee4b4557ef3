"""A row's `hash_ids`, and how many tokens each stands for."""

import hashlib
import json
from array import array
from contextlib import suppress

from patcher.lab.workload.limits import MAX_TOKENS
from patcher.lab.workload.readers.fields import RowError, show

ID_BYTES = 8
_MOONCAKE_BLOCK = 512
_USUAL_BLOCKS = [_MOONCAKE_BLOCK, *(2**power for power in range(21))]


class BlockSizes:
    """The sizes that fit every row so far, whether or not a last, partial block has an id."""

    def __init__(self, given: int | None) -> None:
        self.given = given
        self._with_partial = self._whole_only = range(1, MAX_TOKENS + 1)

    def add(self, tokens: int, ids: int) -> None:
        if self.given:
            if (ids - 1) * self.given >= tokens:
                raise RowError(
                    f"hash_ids: {ids} blocks of {self.given} are too many for {tokens} tokens"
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
        if self.given:
            return self.given
        fitting = [sizes for sizes in (self._with_partial, self._whole_only) if sizes]
        usual = (size for size in _USUAL_BLOCKS for sizes in fitting if size in sizes)
        return next(usual, fitting[0][0])


def _narrowed(sizes: range, smallest: int, largest: int) -> range:
    return range(max(sizes.start, smallest), min(sizes.stop, largest + 1))


def pack_ids(ids: object) -> bytes:
    if isinstance(ids, str):  # A table's cell.
        with suppress(ValueError, RecursionError):
            ids = json.loads(ids)
    if not isinstance(ids, list):
        raise RowError(f"hash_ids: expected a list, found {show(ids)}")
    try:
        return array("q", ids).tobytes()
    except (TypeError, OverflowError):
        return b"".join(map(_pack_one, ids))


def _pack_one(block_id: object) -> bytes:
    """The slow way, for ids that are real hashes, or numbers saved as text or as floats."""
    if isinstance(block_id, float) and block_id.is_integer():
        block_id = int(block_id)
    if not isinstance(block_id, int | str):
        raise RowError(f"hash_ids: expected whole numbers or text, found {show(block_id)}")
    try:
        return array("q", [int(block_id)]).tobytes()
    except (ValueError, OverflowError):
        return hashlib.blake2b(ascii(block_id).encode(), digest_size=ID_BYTES).digest()
