"""JSONL lines as objects."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from patcher.workload.readers.fields import RowError, field_name, show

Row = dict[str, Any]

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def json_rows(lines: Iterable[str]) -> Iterator[Row]:
    """Each line's object, with its top-level keys in snake case."""
    for line in lines:
        line = line.strip().strip("\x1a")  # DOS tools end a file with Ctrl-Z.
        if not line or line.startswith(("#", "//", "```")):
            continue
        if line.startswith("["):
            raise RowError("found a JSON array; write one object a line, as `jq -c '.[]'` does")
        if not line.isascii() and _UNDECODED_BYTE.search(line):
            raise RowError("the text is not UTF-8; save the file as UTF-8")
        row = parse_object(line, "expected one JSON object on each line")
        yield {field_name(key): value for key, value in row.items()}


def parse_object(text: str, context: str) -> Row:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise RowError(f"{context}: {error.msg} (column {error.colno})") from error
    except (ValueError, RecursionError) as error:
        raise RowError(f"{context}: a number is too long or the nesting too deep") from error
    if not isinstance(value, dict):
        raise RowError(f"{context}: found {show(value)}")
    return value
