"""Stream a file's lines, whatever its compression, encoding and line ends."""

import gzip
import io
import json
import zlib
from collections.abc import Generator
from pathlib import Path

from patcher.errors import UserError
from patcher.lab.workload.limits import MAX_EMPTY_LINES, MAX_LINE_CHARACTERS
from patcher.lab.workload.readers.fields import RowError

_BOM = "\ufeff"


class Lines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.number = 0  # Of the line last read, for error messages.
        self._empty = 0

    def count_empty(self) -> None:
        """For each line that holds no row, of which a small gzip file can hold a billion."""
        self._empty += 1
        if self._empty > max(MAX_EMPTY_LINES, 0.9 * self.number):
            raise RowError(f"over the limit of {MAX_EMPTY_LINES:,} empty lines; delete them")

    def read(self) -> Generator[str, None, None]:
        """The lines that are not blank."""
        self.number = self._empty = 0
        try:
            with self.path.open("rb") as file, _decode(file) as text:
                while line := text.readline(MAX_LINE_CHARACTERS + 1):
                    self.number += 1
                    if len(line) > MAX_LINE_CHARACTERS and line[-1] != "\n":
                        raise RowError(f"over the limit of {MAX_LINE_CHARACTERS:,} characters")
                    # On every line, since files get concatenated.
                    if (line := line.lstrip(_BOM)).strip():
                        yield line
                    else:
                        self.count_empty()
        except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
            raise UserError(
                f"{self.path}: damaged or cut short after line {self.number}: {error}"
            ) from error
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from error


def _decode(file: io.BufferedReader) -> io.TextIOWrapper:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    # A stray byte in a column that is not read does no harm; the JSON reader looks for them.
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape")
