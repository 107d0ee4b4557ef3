"""The one way in which a YAML file is read."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from patcher.errors import UserError

MAX_BYTES = 2**20


def read_nodes(path: Path, where: str) -> yaml.Node | None:
    """Nodes keep each value as written, its line, and the repeated keys that a dict would hide.

    `where` names the file in errors. An empty file gives None.
    """
    node: yaml.Node | None = _read(path, where, partial(yaml.compose, Loader=yaml.SafeLoader))
    return node


def read_values(path: Path, where: str) -> object:
    """Plain values, for a file that must be understood as another program will."""
    return _read(path, where, yaml.safe_load)


def _read(path: Path, where: str, parse: Callable[[io.BytesIO], Any]) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{where} is over 1 MiB, the limit for this kind of file")
        # Given a stream, PyYAML quotes none of the text in its errors; it may hold a key.
        stream = io.BytesIO(content)
        stream.name = str(path)
        return parse(stream)
    except OSError as error:
        raise UserError(f"{where} cannot be read: {error.strerror}") from None
    except RecursionError:
        raise UserError(f"{where} is not valid YAML: it is nested too deeply") from None
    except (yaml.YAMLError, OverflowError, ValueError) as error:
        raise UserError(f"{where} is not valid YAML: {error}") from None
