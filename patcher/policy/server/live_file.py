"""Reads a live profile's text, and notices when it changes."""

import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import yaml

from ..knobs import LIVE_KNOBS
from ..values import Value, clean, one_of

_POLL_S = 0.5
_LARGEST_FILE = 2**16
PARSERS = {"format": one_of("1")} | {knob.name: knob.parser for knob in LIVE_KNOBS}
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
    pairs = root.value if isinstance(root, yaml.MappingNode) else [(root, root)] if root else []
    values: dict[str, Value | None] = {}
    for key, value in pairs:
        if key is value or not (isinstance(key.value, str) and isinstance(value.value, str)):
            raise ValueError("must hold `knob: value` lines")
        name = key.value.replace("-", "_")
        if name not in PARSERS:
            raise ValueError(f"has the unknown key {name!r}")
        if name in values:
            raise ValueError(f"sets {name} twice")
        if name in _REMOVABLE and clean(value.value).lower() in ("off", "0"):
            values[name] = None
        elif value.value not in ("", "~", "null"):
            try:
                values[name] = PARSERS[name](clean(value.value))
            except ValueError as expected:
                raise ValueError(f"sets {name} to {value.value!r}; set it to {expected}") from None
    values.pop("format", None)
    return values
