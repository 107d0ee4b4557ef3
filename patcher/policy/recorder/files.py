"""One engine's files in a folder that others may share."""

import math
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from .layout import FILE_PATTERN

# The oldest files are deleted whole, so each is a small part of the folder's limit.
FILE_BYTES = 8 * 2**20
FOLDER_BYTES = 128 * 2**20
# Trials have room of their own, so that later traffic cannot push a verdict out.
TRIAL_BYTES = 2**30
_OF_A_TRIAL = "-trial"


class RotatingFiles:
    """A failed write ends its file, so only a file's last line can be cut short."""

    def __init__(self, folder: Path, header: bytes) -> None:
        self._folder, self._header = folder, header
        self._path: Path | None = None
        self._size = 0
        # How many of the files still to be started belong to a trial.
        self._trial_files: float = 0

    def start_trial(self) -> None:
        self._trial_files, self._path = math.inf, None

    def end_trial(self) -> None:
        """One file more, as a request is written only when it has ended."""
        self._trial_files = 1

    def use_header(self, header: bytes) -> None:
        self._header, self._path = header, None

    def append(self, lines: bytes) -> None:
        path, self._path = self._path, None
        if path and self._size + len(lines) <= FILE_BYTES:
            # Opened each time, as the folder may be moved or emptied under a running server.
            with suppress(FileNotFoundError):
                if path.stat().st_size == self._size:  # A truncated file has lost its header.
                    _write(path, os.O_APPEND, lines)
                    self._path, self._size = path, self._size + len(lines)
                    return
        self._path = self._start_file(self._header + lines)
        self._size = len(self._header) + len(lines)

    def _start_file(self, content: bytes) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        is_trial = self._trial_files > 0
        self._delete_oldest(is_trial)
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
        path = self._folder / FILE_PATTERN.replace("*", name + _OF_A_TRIAL * is_trial)
        try:
            _write(path, os.O_CREAT | os.O_EXCL, content)
        except OSError:
            path.unlink(missing_ok=True)  # Or a full disk would gain a stub every second.
            raise
        self._trial_files -= is_trial
        return path

    def _delete_oldest(self, of_trials: bool) -> None:
        files = []
        for path in self._folder.glob(FILE_PATTERN):
            with suppress(FileNotFoundError):  # Another rank was quicker.
                if path.stem.endswith(_OF_A_TRIAL) == of_trials:
                    files.append((path.stat(), path))
        room = (TRIAL_BYTES if of_trials else FOLDER_BYTES) - FILE_BYTES
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns, reverse=True):
            room -= status.st_size
            if room < 0:
                path.unlink(missing_ok=True)


def _write(path: Path, flags: int, content: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | flags, 0o644)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    finally:
        os.close(descriptor)
