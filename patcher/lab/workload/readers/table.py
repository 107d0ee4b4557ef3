"""The lines of a CSV file as rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from patcher.lab.workload.readers.fields import (
    MISSING,
    RowError,
    field_name,
    without_thousands_points,
)
from patcher.lab.workload.readers.json_rows import Row
from patcher.lab.workload.readers.layouts import COLUMNS, LAYOUTS, REQUIRED, Layout, matching
from patcher.lab.workload.readers.lines import Lines

_MAX_HEADER_CHARACTERS = 10_000
# `contexttokens` means `context_tokens`.
_KNOWN_KEYS = {
    field_name(path).replace("_", ""): field_name(path)
    for layout in LAYOUTS
    for paths in layout.columns.values()
    for path in paths
}
_LABELS = [
    field_name(path)
    for role in ("session", "tenant", "service_tier", "model", "cache_salt", "request_id")
    for path in COLUMNS[role]
]


class Header(NamedTuple):
    layout: Layout
    delimiter: str
    cells: list[str]
    keys: list[str]
    lengths: list[str]  # The keys of the columns that count tokens.


def parse_header(line: str, columns: Mapping[str, str]) -> Header | None:
    if len(line) > _MAX_HEADER_CHARACTERS or line.lstrip().startswith("{"):
        return None
    lacking = None
    for delimiter in ",;\t| ":
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        keys = [_KNOWN_KEYS.get(key.replace("_", ""), key) for key in map(field_name, cells)]
        for layout in matching(keys, columns):
            names = layout.columns
            # A path of the user's may lead into JSON in a column's cells.
            names |= {role: (path, path.partition(".")[0]) for role, path in columns.items()}
            found = {role: _key_of(names[role], keys) for role in REQUIRED}
            missing = [role for role in REQUIRED if not found[role]]
            if not missing:
                if repeated := [key for key in found.values() if keys.count(key) > 1]:
                    raise RowError(f"two columns are named {cells[keys.index(repeated[0])]}")
                counts = (found["prompt_tokens"], found["output_tokens"])
                lengths = [key for key in keys if key in counts or key.endswith("tokens")]
                return Header(layout, delimiter, cells, keys, lengths)
            if len(missing) == 1 and delimiter != " ":
                lacking = lacking or names[missing[0]][0]
    if lacking:
        raise RowError(f"the header has no {lacking} column")
    return None


def _key_of(paths: Iterable[str], keys: list[str]) -> str:
    return next((key for key in map(field_name, paths) if key in keys), "")


def table_rows(header: Header, text: Iterable[str], lines: Lines) -> Iterator[Row]:
    width = len(header.cells)
    numbers: list[int] = []  # Of the lines of the row being read.

    def numbered(line: str) -> str:
        numbers.append(lines.number)
        return line

    try:
        for cells in csv.reader(
            map(numbered, text), delimiter=header.delimiter, skipinitialspace=True
        ):
            row_start, row_end = numbers[0], numbers[-1]
            numbers.clear()
            if _is_filler(cells, header):
                lines.count_empty()
                continue
            if row_end > row_start and any(cell.count(header.delimiter) >= width for cell in cells):
                raise RowError("a quote is not closed, and takes in the rows below", row_start)
            if "".join(cells[width:]).strip():
                raise RowError(f"{len(cells)} cells, but the header has {width}")
            cells += [""] * (width - len(cells))
            row = dict(zip(header.keys, cells, strict=False))
            # Or all rows with no session would be read as one session, named None.
            row |= {key: "" for key in _LABELS if row.get(key) in MISSING}
            if header.delimiter == ";":  # Spreadsheets use it where the comma marks decimals.
                row |= {key: without_thousands_points(row[key]) for key in header.lengths}
            yield row
    except csv.Error as error:
        raise RowError(f"not valid CSV: {error}", numbers[0]) from error


def _is_filler(cells: list[str], header: Header) -> bool:
    """An empty row, a comment, a rule, or the header again where files were joined."""
    if not cells or cells == header.cells:
        return True
    if cells[0][:1].isdigit():
        return False
    is_comment = cells[0] == "#" or cells[0].startswith("# ")
    return is_comment or not re.search(r"\w", "".join(cells))
