"""Reads a live profile's text, and notices when it changes."""

import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import yaml

from ..knobs import LIVE_KNOBS
from ..profile_text import values_in
from ..values import Value, clean

# A change must read the same twice, so it applies within a second.
_POLL_S = 0.5
# Bytes. A profile is a few lines, so more is the wrong file.
_LARGEST_FILE = 2**16
# `off` or 0 takes back what the server was started with.
_REMOVABLE = {knob.name for knob in LIVE_KNOBS if knob.type and knob.off is None}


class LiveFile:
    """Polled by content and on a thread: a ConfigMap swaps a link, and a mount can hang."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Called on the polling thread.
        self.on_change: Callable[[], object] = lambda: None
        # Its bytes, or why they could not be read, as two polls in a row found them.
        self.settled = self._last = self._read()

    def poll(self) -> None:
        found = self._read()
        if found == self._last and found != self.settled:
            self.settled = found
            self.on_change()
        self._last = found

    def watch(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        threading.Thread(target=_poll_while_alive, args=[weakref.ref(self)], daemon=True).start()

    def _read(self) -> bytes | str:
        try:
            with self._path.open("rb") as file:
                return file.read(_LARGEST_FILE + 1)
        except OSError as error:
            return f"cannot be read: {error.strerror}"


def _poll_while_alive(reference: weakref.ref[LiveFile]) -> None:
    while file := reference():
        try:
            file.poll()
        except Exception as error:
            file._on_failure(error)
        del file
        time.sleep(_POLL_S)


def parse(content: bytes | str) -> dict[str, Value | None]:
    """Raises ValueError with the rest of a sentence about the file."""
    if isinstance(content, str):
        raise ValueError(content)
    if len(content) > _LARGEST_FILE:
        raise ValueError(f"is larger than {_LARGEST_FILE:,} bytes")
    try:
        root = yaml.compose(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, OverflowError, ValueError) as error:
        # The last two come from escapes that name no character.
        raise ValueError(f"is not valid YAML: {' '.join(str(error).split())}") from None
    taken_back: dict[str, Value | None] = {}
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        name = str(key.value).replace("-", "_")
        if name in _REMOVABLE and clean(str(value.value)).lower() in ("off", "0"):
            taken_back[name], value.value = None, ""
    return values_in(root) | taken_back
