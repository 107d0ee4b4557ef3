"""Stream a file's lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator
from pathlib import Path

from patcher.errors import UserError
from patcher.workload.limits import MAX_LINE_CHARACTERS
from patcher.workload.readers.fields import RowError

_BOM = "\ufeff"
_OTHER_CONTAINERS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"PAR1": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}


class Lines:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.number = 0  # Of the line last read, for error messages.

    def read(self) -> Generator[str, None, None]:
        try:
            with self._path.open("rb") as file, self._decode(file) as text:
                while line := text.readline(MAX_LINE_CHARACTERS + 1):
                    self.number += 1
                    if len(line) > MAX_LINE_CHARACTERS and line[-1] != "\n":
                        raise RowError(f"over the limit of {MAX_LINE_CHARACTERS:,} characters")
                    # On every line, since files get concatenated.
                    yield line.lstrip(_BOM)
        except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
            raise UserError(
                f"{self._path}: damaged or cut short after line {self.number}: {error}"
            ) from error
        except OSError as error:
            raise UserError(f"cannot read {self._path}: {error.strerror}") from error

    def _decode(self, file: io.BufferedReader) -> io.TextIOWrapper:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        start = stream.peek(8)
        for magic, description in _OTHER_CONTAINERS.items():
            if start.startswith(magic):
                raise UserError(f"{self._path} is {description}; give CSV or JSONL, plain or gzip")
        # A stray byte in a column that is not read does no harm; the JSON reader looks for them.
        return io.TextIOWrapper(stream, _encoding(start), errors="surrogateescape")


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1:4:2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[0:4:2] == b"\0\0" else "utf-8"
