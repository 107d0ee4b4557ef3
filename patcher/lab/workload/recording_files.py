"""The files that a server writes under RECORD_TRACE, checked and merged."""

import glob
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.workload.limits import MAX_TOKENS
from patcher.lab.workload.readers.fields import RowError
from patcher.lab.workload.readers.lines import Lines
from patcher.policy.recorder.layout import FILE_PATTERN, FORMAT, ID_BYTES, SPENT_ON, named_blocks

with needs_analysis_extra("reading a recording"):
    import msgspec

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=8 * MAX_TOKENS)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**62)]
_Target = Annotated[float, msgspec.Meta(gt=0)]


class Header(msgspec.Struct):
    """One engine, under one setting."""

    engine: str
    rank: int
    vllm_version: str
    model: str
    max_model_len: _Size
    kv_tokens: _Size
    kv_bytes_per_token: _Count  # 0 if the recorder could not tell.
    block_size: _Size
    hash_block_size: _Size
    hybrid: bool
    async_scheduling: bool
    scheduling_policy: Literal["fcfs", "priority"]
    stock_defaults: tuple[_Size, _Size] | None
    unmodelled: list[str]
    knobs: dict[str, int | float | str]
    graph_sizes: tuple[_Size, ...] | None = None  # For steps with a prefill. None if not recorded.
    draft_tokens: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    draft_method: Literal["eagle", "mtp", "multi-module-mtp", "ngram"] | None = None


class Row(msgspec.Struct):
    """A request. Its arrival is in microseconds since 1970, and its other times since then."""

    arrival: _Count
    queued: _Count
    finished: _Count
    outcome: str
    prompt_tokens: _Tokens
    output_tokens: _Tokens
    cached_tokens: _Tokens
    blocks: _Tokens
    prefix_ids: bytes
    scheduled: _Count | None = None
    first_token: _Count | None = None
    max_tokens: _Size | None = None
    priority: int = 0
    preemptions: _Count = 0
    service_tier: str | None = None
    target_ttft_ms: _Target | None = None
    target_itl_ms: _Target | None = None
    tenant: str | None = None
    skips_cache: bool = False
    spent: dict[str, _Count] | None = None  # Until its first token, by `SPENT_ON`.
    id_digest: str | None = None
    # Under speculative decoding: its steps after its first token, and their drafted tokens.
    decode_steps: _Count = 0
    drafts: _Count = 0


class Step(NamedTuple):
    microseconds: _Count
    decodes: _Tokens
    decode_context: _Count  # Summed.
    longest_decode_context: _Tokens
    chunks: list[tuple[_Tokens, _Tokens]]  # New tokens, and context.
    drafts: _Tokens = 0


class Block(msgspec.Struct):
    """One engine's block of a trial."""

    stock: bool
    at: _Count
    seconds: _Size
    gaps: list[tuple[_Tokens, _Count]]  # Between tokens: a `gap_bin`, and how many fell in it.


class Event(msgspec.Struct):
    trial: str  # "started", or why it ended.
    at: _Count
    minutes: _Target


class _StepRun(msgspec.Struct):
    steps: Annotated[list[Step], msgspec.Meta(min_length=1)]


class _Version(msgspec.Struct):
    format: int


class _NewerFormat(Exception):
    pass


_DAMAGE = (msgspec.DecodeError, RowError, RecursionError, UnicodeError)
_Record = Row | _StepRun | Block | Event
# A line's kind, by a key that only it has. No string's text can look like a key.
_KINDS: dict[str, type[_Record]] = {'"steps":': _StepRun, '"gaps":': Block, '"trial":': Event}


@dataclass(frozen=True)
class Recording:
    name: str
    requests: list[tuple[Header, Row]]  # Never empty; by arrival.
    step_runs: list[tuple[Header, list[Step]]]  # Each of consecutive steps.
    blocks: list[tuple[Header, Block]] = field(default_factory=list)
    events: list[tuple[Header, Event]] = field(default_factory=list)  # By time.
    notes: tuple[str, ...] = ()  # What could not be read.

    @property
    def latest(self) -> Header:
        return self.requests[-1][0]


def load_recording(path: Path) -> Recording:
    """A folder, or one of its files."""
    # By identity, as a file may be there compressed too.
    requests: dict[object, tuple[Header, Row]] = {}
    blocks: dict[object, tuple[Header, Block]] = {}
    events: dict[object, tuple[Header, Event]] = {}
    runs = []
    notes: list[str] = []
    for file in sorted(path.glob(f"{FILE_PATTERN}*")) if path.is_dir() else [path]:
        for header, record in _records(file, notes):
            if isinstance(record, Row):
                key = header.engine, record.arrival, record.queued, record.finished
                requests[key] = header, record
            elif isinstance(record, Block):
                blocks[header.engine, record.at, record.seconds] = header, record
            elif isinstance(record, Event):
                events[header.engine, record.at, record.trial] = header, record
            else:
                runs.append((header, record.steps))
    if notes and not requests:
        raise UserError(notes[0])
    if not requests:
        raise UserError(f"{path}: no request is recorded yet; each is written once it has ended")
    if len(models := {header.model for header, _ in requests.values()}) > 1:
        names = " and ".join(map(repr, sorted(models)))
        raise UserError(f"{path} holds recordings of {names}; give each model its own folder")
    return Recording(
        str(path),
        sorted(requests.values(), key=lambda each: each[1].arrival),
        runs,
        list(blocks.values()),
        sorted(events.values(), key=lambda each: each[1].at),
        tuple(notes),
    )


def prefix_ids(header: Header, row: Row) -> dict[int, bytes]:
    """By the length of the prefix, in tokens."""
    size = header.hash_block_size
    return {
        blocks * size: row.prefix_ids[at * ID_BYTES : (at + 1) * ID_BYTES]
        for at, blocks in enumerate(named_blocks(row.blocks, row.cached_tokens // size, size))
    }


def _records(file: Path, notes: list[str]) -> Iterator[tuple[Header, _Record]]:
    """A file that has lost its start, its end or a line costs only what it lost."""
    lines, header, orphans = Lines(file), None, 0
    damaged: list[str] = []
    try:
        with closing(lines.read()) as text:
            # A server that was killed, or is still writing, leaves its last line unended.
            for line in (each for each in text if each.endswith("\n") and each.strip()):
                try:
                    if '"kind":' in line:
                        header = None  # If this one is damaged, the last does not stand for it.
                        header = _header(line)
                    elif header := header or (None if orphans else _header_of_a_copy(file)):
                        yield header, _record(line, header)
                    else:
                        orphans += 1
                except _DAMAGE as error:
                    damaged.append(f"line {lines.number}: {error}")
    except _NewerFormat as error:
        raise UserError(f"{file}, line {lines.number}: {error}") from error
    except RowError as error:
        notes.append(f"{file}, line {lines.number}: {error}; the rest of the file is left out")
    except UserError as error:
        notes.append(str(error))
    if damaged:
        notes.append(f"{file}, {damaged[0]}; damaged lines left out: {len(damaged):,}")
    if orphans:
        notes.append(f"{file} has lost its first line; lines left out: {orphans:,}")


def _header_of_a_copy(file: Path) -> Header | None:
    """After logrotate's `copytruncate`, it is in the copy."""
    for copy in file.parent.glob(f"{glob.escape(file.name.partition('.')[0])}.jsonl*"):
        with suppress(UserError, *_DAMAGE), closing(Lines(copy).read()) as text:
            if '"kind":' in (line := next(text, "")) and line.endswith("\n"):
                return _header(line)
    return None


def _header(line: str) -> Header:
    if not 1 <= (version := msgspec.json.decode(line, type=_Version).format) <= FORMAT:
        raise _NewerFormat(f"this release reads recordings up to format {FORMAT}, not {version}")
    return msgspec.json.decode(line, type=Header)


def _record(line: str, header: Header) -> _Record:
    for key, kind in _KINDS.items():
        if key in line:
            return msgspec.json.decode(line, type=kind)
    row, size = msgspec.json.decode(line, type=Row), header.hash_block_size
    named = named_blocks(row.blocks, row.cached_tokens // size, size)
    if len(row.prefix_ids) != len(named) * ID_BYTES or row.blocks * size > row.prompt_tokens:
        raise RowError("prefix_ids and blocks do not fit the prompt")
    if row.spent and not row.spent.keys() <= SPENT_ON.keys():
        raise RowError(f"spent: expected only {', '.join(SPENT_ON)}")
    return row
