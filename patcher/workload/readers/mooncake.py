"""Mooncake JSONL: lengths, and an id for each block of the prompt."""

import hashlib
from array import array
from collections.abc import Iterable

from patcher.workload.prefix_index import PrefixIndex
from patcher.workload.prefix_tree import ROOT
from patcher.workload.readers.block_size import BlockSizes
from patcher.workload.readers.fields import RowError, show, token_count
from patcher.workload.readers.json_rows import Row
from patcher.workload.readers.lines import Lines
from patcher.workload.readers.rows import RowCollector
from patcher.workload.trace import Trace

_ID_BYTES = 8


def is_row(row: Row) -> bool:
    return "input_length" in row or "output_length" in row or "hash_ids" in row


def read(name: str, rows: Iterable[Row], lines: Lines, block_tokens: int | None) -> Trace:
    collector = RowCollector(name, lines, "timestamp", unit_s=1e-3)
    index, sizes = PrefixIndex(_ID_BYTES), BlockSizes(block_tokens)
    has_ids = False
    for row in rows:
        prompt = token_count(row.get("input_length"), "input_length")
        node = ROOT
        if packed := _pack(row.get("hash_ids")):
            has_ids = True
            sizes.add(prompt, len(packed) // _ID_BYTES)
            node = index.add(packed)
        collector.add(
            row.get("timestamp"),
            prompt,
            token_count(row.get("output_length"), "output_length", minimum=0),
            node,
            request_id=row.get("request_id"),
            priority=row.get("priority"),
        )
    block = sizes.best()
    tree, renumbered = index.to_tree(lambda blocks: blocks * block)
    return collector.finish(
        "Mooncake JSONL", tree, renumbered, block_tokens=block if has_ids else None
    )


def _pack(ids: object) -> bytes:
    if ids is None:
        return b""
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
        return hashlib.blake2b(ascii(block_id).encode(), digest_size=_ID_BYTES).digest()
