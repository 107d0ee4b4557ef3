"""Load a trace by file or by name, telling the format from the content."""

import os
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from patcher.errors import UserError
from patcher.lab.workload import builtin, generated, native, recording
from patcher.lab.workload.coarse_clock import spread_ticks
from patcher.lab.workload.readers.columns import Columns
from patcher.lab.workload.readers.fields import RowError, show
from patcher.lab.workload.readers.json_rows import Row, json_rows
from patcher.lab.workload.readers.layouts import COLUMNS, Layout, matching
from patcher.lab.workload.readers.lines import Lines
from patcher.lab.workload.readers.reader import Options, Reader
from patcher.lab.workload.readers.table import parse_header, table_rows
from patcher.lab.workload.trace import Trace

_MAX_TITLE_LINES = 50
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".gz")
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19]")
_ADVICE = (
    "A trace has each request's time and lengths, in CSV or JSONL; name other fields with "
    "--columns. A server's log and /metrics have none: serve with RECORD_TRACE=DIR to record one"
)


def load_trace(source: str, *, seed: int = 0, raw_times: bool = False, **given: Any) -> Trace:
    """Read a file or a folder, or generate a workload from its name or recipe and `seed`.

    `raw_times` keeps a coarse clock's ticks. The other arguments are fields of `Options`.
    """
    options = Options(**given)
    if unknown := [role for role in options.columns if role not in COLUMNS]:
        raise UserError(f"--columns: {show(unknown[0])} is not one of {', '.join(COLUMNS)}")
    if source in builtin.WORKLOADS:
        _refuse_log_options(source, options)
        return builtin.generate(source, seed)
    if source.startswith(generated.PREFIX):
        _refuse_log_options(source, options)
        return generated.generate(source, seed)
    if not os.path.exists(source):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        names = ", ".join([*builtin.WORKLOADS, generated.EXAMPLE])
        raise UserError(f"{source}: no such file, and no such built-in workload ({names})")
    if recording.is_recording(Path(source)):
        _refuse_log_options(source, options)
        return recording.read_recording(Path(source))
    trace = _read(source, options)
    return trace if raw_times else spread_ticks(trace)


def _refuse_log_options(source: str, options: Options) -> None:
    if options.time_unit or options.only_model is not None or options.columns:
        raise UserError(f"--time-unit, --only-model and --columns apply to logs, not to {source}")


def _read(source: str, options: Options) -> Trace:
    files = _Files(Path(source), options.columns)
    try:
        with closing(files.rows()) as rows:
            if (first := next(rows, None)) is None:
                raise UserError(f"{source} holds no requests")
            if files.layout is None:
                _refuse_log_options(source, options)
                trace = native.read(source, first, rows, files.lines)
            else:
                reader = Reader(source, files.layout, files.lines, options)
                trace = reader.read(chain([first], rows), files.container)
    except (RowError, RecursionError) as error:
        cause = error if isinstance(error, RowError) else RowError("the nesting is too deep")
        where = source if files.lines.path == Path(source) else files.lines.path
        raise UserError(f"{where}, line {cause.line or files.lines.number}: {cause}") from error
    if files.others:
        note = f"not read, being no CSV or JSON by name: {show([p.name for p in files.others])}"
        return replace(trace, notes=(*trace.notes, note))
    return trace


class _Files:
    """The rows of a file, or of a folder's files in the order of their names."""

    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._columns = columns
        self._paths = [] if path.is_dir() else [path]
        self.others: list[Path] = []
        if path.is_dir():
            for entry in sorted(path.glob("[!.]*")):
                # A rotated log has a number after its suffix.
                is_trace = entry.name.lower().rstrip(".0123456789").endswith(_SUFFIXES)
                (self._paths if is_trace else self.others).append(entry)
        self.lines = Lines(path)
        self.layout: Layout | None = None  # Stays None for an export.
        self.container = "JSONL"

    def rows(self) -> Generator[Row, None, None]:
        if not self._paths:
            raise UserError(
                f"{self.lines.path} has no readable file that ends in {', '.join(_SUFFIXES)}. "
                "A server with RECORD_TRACE writes one there once a request has ended"
            )
        for path in self._paths:
            self.lines.path = path
            with closing(self.lines.read()) as text:
                try:
                    layout, rows = self._open(text)
                except RowError as error:
                    raise RowError(f"{error}. {_ADVICE}") from error
                if path != self._paths[0] and (layout is None or layout != self.layout):
                    raise RowError(f"it cannot be joined to {show(self._paths[0].name)}")
                self.layout = layout
                yield from rows

    def _open(self, text: Iterator[str]) -> tuple[Layout | None, Iterator[Row]]:
        """Start at the CSV header or the first JSON row, past whatever people wrote above it."""
        problem = f"the file is empty. {_ADVICE}"
        for line in islice(text, _MAX_TITLE_LINES):
            if _BINARY.search(line):
                problem = "not text, but perhaps a zip archive; give CSV or JSONL, plain or gzip"
                break
            problem, stripped = f"not a trace. {_ADVICE}", line.strip()
            if header := parse_header(line, self._columns):
                self.container = "CSV"
                return header.layout, table_rows(header, text, self.lines)
            # A row that lost its beginning is a bad row, not a title.
            if stripped.startswith(("{", "[{")) or stripped.endswith("}") or stripped == "[":
                rows = json_rows(chain([line], text))
                first = next(rows)
                return self._json_layout(first), chain([first], rows)
        raise UserError(f"{self.lines.path}: {problem}")

    def _json_layout(self, first: Row) -> Layout | None:
        if native.is_header(first):
            return None
        layout = next(matching(first, self._columns))
        is_known = layout.has_text or any(layout.marks)
        if not is_known and not Columns(layout.columns).may_have(first, "prompt_tokens"):
            raise RowError("found none of the fields body, messages, prompt, prompt_tokens")
        return layout
