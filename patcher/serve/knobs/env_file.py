"""Read a Compose `.env` file, and change some of its variables without touching the rest."""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra

with needs_analysis_extra("reading a .env file"):
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

_BYTE_ORDER_MARK = "\ufeff"
_NAME = re.compile(r"[\w.\[\]-]+")
# Compose also takes `NAME: value`, which python-dotenv does not.
_COLON = re.compile(r"^([ \t]*(?:export[ \t]+)?\w+[ \t]*):", re.MULTILINE)
_BLANK_LINES = re.compile(r"(?:\s*\n)?")


def _quote(name: str, value: str) -> str:
    if re.fullmatch(r"[\w.,:/@+-]*", value):
        return value
    # Compose and python-dotenv disagree on how to escape these.
    if re.search(r"['\\$]", value) or not value.isprintable():
        raise UserError(f"{name} is {value!r}, which a .env file cannot hold safely")
    return f"'{value}'"


class _Entry(NamedTuple):
    name: str | None  # None for a comment.
    text: str  # As written, with the blank lines before it.


class EnvFile:
    """A missing file reads as an empty one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            text = path.read_bytes().decode(errors="surrogateescape")
        except FileNotFoundError:
            text = ""
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        self._text = text.removeprefix(_BYTE_ORDER_MARK)
        self._mark = text.removesuffix(self._text)
        self._parseable = _COLON.sub(r"\1=", self._text)
        self._entries = list(self._split())

    def variables(self) -> dict[str, str]:
        values = dotenv_values(stream=io.StringIO(self._parseable))
        return {name: value for name, value in values.items() if value is not None}

    def changed(self, values: Mapping[str, str | None]) -> str:
        """The text with each variable set where it first stood, or removed if None."""
        newline = "\r\n" if "\r\n" in self._text else "\n"
        unwritten = {n: f"{n}={_quote(n, v)}{newline}" for n, v in values.items() if v is not None}
        pieces = []
        for name, text in self._entries:
            if name is not None and name in values:
                blank_lines = _BLANK_LINES.match(text)
                text = (blank_lines[0] if blank_lines else "") + unwritten.pop(name, "")
            pieces.append(text)
        kept = "".join(pieces)
        if unwritten and kept and not kept.endswith("\n"):
            kept += newline
        return self._mark + kept + "".join(unwritten.values())

    def _split(self) -> Iterator[_Entry]:
        start = 0
        for binding in parse_stream(io.StringIO(self._parseable)):
            text = self._text[start : start + len(binding.original.string)]
            if binding.error or (binding.key and not _NAME.fullmatch(binding.key)):
                # The line is not quoted, since it may hold a secret.
                line = self._text.count("\n", 0, start + len(text) - len(text.lstrip())) + 1
                raise UserError(
                    f"{self._path}, line {line}: expected NAME=value, as in a .env file"
                )
            yield _Entry(binding.key, text)
            start += len(text)
