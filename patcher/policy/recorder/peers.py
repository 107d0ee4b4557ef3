"""Lets the engines that record in one folder settle on one length for a trial's blocks."""

import time
from contextlib import suppress
from pathlib import Path

_PREFIX = ".trial-"
# An engine that has not renewed its wish for this long is gone.
_FRESH_S = 30


class Peers:
    """A wish is an empty file. Only `exchange` touches the disk, on the writer's thread."""

    def __init__(self, folder: Path, engine: str) -> None:
        # In seconds: None outside a trial, and 0 while this engine has seen too little to say.
        self.wish: int | None = None
        self.longest = 0
        self._folder, self._own = folder, f"{_PREFIX}{engine}-"
        self._published: Path | None = None

    def exchange(self) -> None:
        wish = self.wish
        mine = self._folder / f"{self._own}{wish}" if wish else None
        # The writer reports a folder that cannot be written.
        with suppress(OSError):
            if mine:
                mine.touch()
            if self._published not in (None, mine):
                self._published.unlink(missing_ok=True)
            self._published = mine
            self.longest = 0 if wish is None else max(self._others(), default=0)

    def _others(self) -> list[int]:
        wishes = []
        for path in self._folder.glob(f"{_PREFIX}*"):
            with suppress(FileNotFoundError, ValueError):
                if time.time() - path.stat().st_mtime > _FRESH_S:
                    path.unlink()
                elif not path.name.startswith(self._own):
                    wishes.append(int(path.name.rpartition("-")[2]))
        return wishes
