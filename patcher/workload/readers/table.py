"""Azure and BurstGPT CSV: a time and two lengths to a row."""

import csv
import re
from collections.abc import Iterable
from typing import NamedTuple

from patcher.errors import UserError
from patcher.workload.prefix_tree import ROOT, PrefixTree
from patcher.workload.readers.fields import (
    RowError,
    field_name,
    token_count,
    without_thousands_points,
)
from patcher.workload.readers.lines import Lines
from patcher.workload.readers.rows import RowCollector
from patcher.workload.trace import Trace

_AZURE, _BURSTGPT = "Azure CSV", "BurstGPT CSV"
_LAYOUTS = {
    _AZURE: ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    _BURSTGPT: ("Timestamp", "Request tokens", "Response tokens"),
}
_MAX_HEADER_CHARACTERS = 10_000
_SPREADSHEET_DAYS = range(40_000, 60_000)  # 2009 to 2064.


class Header(NamedTuple):
    layout: str
    delimiter: str
    cells: list[str]
    columns: list[int]  # Of the time, the prompt and the output.


def parse_header(line: str) -> Header | None:
    if len(line) > _MAX_HEADER_CHARACTERS or line.lstrip().startswith("{"):
        return None
    for delimiter in ",;\t| ":
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = [_letters(cell) for cell in cells]
        for layout, fields in _LAYOUTS.items():
            wanted = [_letters(field) for field in fields]
            if all(name in names for name in wanted):
                if repeated := [f for f in fields if names.count(_letters(f)) > 1]:
                    raise RowError(f"two columns are named {repeated[0]}")
                return Header(layout, delimiter, cells, [names.index(name) for name in wanted])
            missing = [field for field in fields if _letters(field) not in names]
            if len(missing) == 1 and delimiter != " ":
                raise RowError(f"the header has no {missing[0]} column")
    return None


def _letters(name: str) -> str:
    return field_name(name).replace("_", "")


def read(name: str, header: Header, text: Iterable[str], lines: Lines) -> Trace:
    time_field, prompt_field, output_field = _LAYOUTS[header.layout]
    time_at, prompt_at, output_at = header.columns
    width = len(header.cells)
    collector = RowCollector(name, lines, time_field, unit_s=1)
    rows = csv.reader(text, delimiter=header.delimiter, skipinitialspace=True)
    row_end = lines.number
    try:
        for cells in rows:
            row_start, row_end = row_end + 1, lines.number
            if _is_filler(cells, header):
                continue
            if row_end > row_start and any(cell.count(header.delimiter) >= width for cell in cells):
                raise RowError("a quote is not closed, and takes in the rows below", row_start)
            if "".join(cells[width:]).strip():
                raise RowError(f"{len(cells)} cells, but the header has {width}")
            cells += [""] * (width - len(cells))
            if header.delimiter == ";":  # Spreadsheets use it where the comma marks decimals.
                for column in (prompt_at, output_at):
                    cells[column] = without_thousands_points(cells[column])
            output = token_count(cells[output_at], output_field, minimum=0)
            is_failure = header.layout == _BURSTGPT and output == 0
            prompt = token_count(cells[prompt_at], prompt_field, minimum=0 if is_failure else 1)
            if prompt:
                collector.add(cells[time_at], prompt, output, ROOT)
            else:
                collector.note("a failed request without tokens, left out")
    except csv.Error as error:
        raise RowError(f"not valid CSV: {error}", row_end + 1) from error
    if header.layout == _AZURE and collector.times.kind == "numbers":
        _refuse_spreadsheet_days(name, collector.times.microseconds())
    return collector.finish(header.layout, PrefixTree())


def _is_filler(cells: list[str], header: Header) -> bool:
    """An empty row, a comment, a rule, or the header again where files were joined."""
    if not cells or cells == header.cells:
        return True
    if cells[0][:1].isdigit():
        return False
    is_comment = cells[0] == "#" or cells[0].startswith("# ")
    return is_comment or not re.search(r"\w", "".join(cells))


def _refuse_spreadsheet_days(name: str, microseconds: Iterable[int]) -> None:
    if all(time // 10**6 in _SPREADSHEET_DAYS for time in microseconds):
        raise UserError(
            f"{name}: the TIMESTAMP values may be seconds or a spreadsheet's count of days; "
            "write dates like 2024-01-31 18:15:46.68, or seconds from the first request"
        )
