"""Keeps cached bytecode from outliving its source."""

import importlib.util
from pathlib import Path

# PEP 552: with these flags Python runs the bytecode without looking at the source.
_UNCHECKED_HASH = (0b01).to_bytes(4, "little")


def drop_bytecode(source: Path) -> None:
    for cached in _cached_files(source):
        cached.unlink(missing_ok=True)


def has_stale_bytecode(source: Path, content: bytes) -> bool:
    unchecked = importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH
    for cached in _cached_files(source):
        with cached.open("rb") as stream:
            header = stream.read(16)
        if header.startswith(unchecked) and header[8:] != importlib.util.source_hash(content):
            return True
    return False


def _cached_files(source: Path) -> list[Path]:
    return list((source.parent / "__pycache__").glob(f"{source.stem}.*.pyc"))
