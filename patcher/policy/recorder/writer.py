"""The thread that keys prefix ids and writes records, so that no step waits for a disk."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable
from logging import Logger
from pathlib import Path

import msgspec

from .files import RotatingFiles
from .layout import ID_BYTES
from .notes import Record
from .peers import Peers

# Records that may wait for the disk. Beyond that they are counted as lost, to bound the memory.
MOST_PENDING = 8192
# A kill loses one interval's records, and a stop waits this long at most for the last of them.
_INTERVAL_S, _LAST_WRITE_S = 1.0, 2.0
# Each write lets go of the interpreter, so this bounds how long a step can wait for it.
_RECORDS_PER_WRITE = 32


class Writer:
    def __init__(self, folder: Path, header: Record, secret: bytes, logger: Logger) -> None:
        self._folder, self._header, self._logger = folder, header, logger
        self.engine: str = header["engine"]
        self.peers = Peers(folder, self.engine)
        self._encode = msgspec.json.Encoder().encode_lines
        self._files = RotatingFiles(folder, self._encode([header]))
        key = hashlib.blake2s(secret).digest()
        self._keyed_hash = hashlib.blake2s(key=key, digest_size=ID_BYTES)
        self._pending: deque[tuple[Record, Record]] = deque()
        self._written_header = header
        self._dropped = self._unwritten = 0  # One for each thread, so neither needs a lock.
        self._is_failing = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trace-recorder", daemon=True)

    @property
    def lost(self) -> int:
        return self._dropped + self._unwritten

    def start(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._thread.start()

    def put(self, record: Record) -> None:
        if len(self._pending) < MOST_PENDING:
            self._pending.append((self._header, record))
        else:
            self._dropped += 1

    def change_header(self, **fields: object) -> None:
        self._header = self._header | fields

    def stop(self) -> None:
        self._stop.set()

    def close(self) -> None:
        self.stop()
        self._thread.join(_LAST_WRITE_S)

    def flush(self) -> None:
        pending = self._pending
        while pending:
            header = pending[0][0]
            records: list[Record] = []
            while pending and pending[0][0] is header and len(records) < _RECORDS_PER_WRITE:
                records.append(pending.popleft()[1])
            try:
                self._write(header, records)
            except Exception as error:  # Whatever it is, it may cost only these records.
                self._unwritten += len(records)
                if not self._is_failing:
                    self._logger.warning(
                        "vllm-prefill: cannot record in %s, so records are lost: %s",
                        self._folder,
                        error,
                    )
                self._is_failing = True
            else:
                self._is_failing = False

    def _run(self) -> None:
        try:
            while not self._stop.wait(_INTERVAL_S):
                self.flush()
                self.peers.exchange()
            self.flush()
            self.peers.wish = None
            self.peers.exchange()
        except Exception as error:
            self._on_failure(error)

    def _write(self, header: Record, records: list[Record]) -> None:
        if header is not self._written_header:
            self._files.use_header(self._encode([header]))
            self._written_header = header
        for record in records:
            if "prefix_ids" in record:
                record["prefix_ids"] = self._keyed(record["prefix_ids"])
            elif record.get("trial") == "started":
                self._files.start_trial()
            elif "trial" in record:
                self._files.end_trial()
        self._files.append(self._encode(records))

    def _keyed(self, block_hashes: list[bytes]) -> bytes:
        """vLLM's own hashes can be computed from a guessed prompt. These cannot."""
        fresh, ids = self._keyed_hash.copy, []
        for block_hash in block_hashes:
            keyed = fresh()
            keyed.update(block_hash)
            ids.append(keyed.digest())
        return b"".join(ids)
