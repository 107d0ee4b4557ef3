"""JSONL lines as objects."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from patcher.lab.workload.limits import MAX_LINE_CHARACTERS
from patcher.lab.workload.readers.fields import RowError, field_name, show

Row = dict[str, Any]

_EXPECTED = "expected one JSON object on each line"
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def json_rows(lines: Iterable[str]) -> Iterator[Row]:
    """Each line's object, with its top-level keys in snake case."""
    lines = iter(lines)
    for line in lines:
        line = line.strip()
        if line.startswith("["):
            raise RowError("found a JSON array; write one object a line, as `jq -c '.[]'` does")
        if line == "{":
            line = _indented_object(lines)
        if not line.startswith("{"):
            raise RowError(f"{_EXPECTED}, but this one starts with {show(line[:3])}")
        if not line.isascii() and _UNDECODED_BYTE.search(line):
            raise RowError("the text is not UTF-8; save the file as UTF-8")
        row = parse_object(line, _EXPECTED)
        yield {field_name(key): value for key, value in row.items()}


def _indented_object(lines: Iterator[str]) -> str:
    parts, size = ["{"], 0
    for line in lines:
        parts.append(line.strip())
        if (size := size + len(parts[-1]) + 1) > MAX_LINE_CHARACTERS:
            raise RowError(f"an object is over the limit of {MAX_LINE_CHARACTERS:,} characters")
        if line.rstrip() == "}":
            break
    return " ".join(parts)


def parse_object(text: str, context: str) -> Row:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise RowError(f"{context}: {error.msg} (column {error.colno})") from error
    except (ValueError, RecursionError) as error:
        raise RowError(f"{context}: a number is too long or the nesting too deep") from error
    if not isinstance(value, dict):
        raise RowError(f"{context}: found another kind of value")
    return value
