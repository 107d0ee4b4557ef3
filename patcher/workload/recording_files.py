"""The files that a server writes under RECORD_TRACE, checked and merged."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.policy.recorder.layout import FILE_PATTERN, FORMAT, ID_BYTES, named_blocks
from patcher.workload.limits import MAX_TOKENS
from patcher.workload.readers.fields import RowError
from patcher.workload.readers.lines import Lines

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


class Step(NamedTuple):
    microseconds: _Count
    decodes: _Tokens
    decode_context: _Count  # Summed.
    longest_decode_context: _Tokens
    chunks: list[tuple[_Tokens, _Tokens]]  # New tokens, and context.


class _StepRun(msgspec.Struct):
    steps: Annotated[list[Step], msgspec.Meta(min_length=1)]


class _Version(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Recording:
    name: str
    requests: list[tuple[Header, Row]]  # Never empty; by arrival.
    step_runs: list[tuple[Header, list[Step]]]  # Each of consecutive steps.

    @property
    def latest(self) -> Header:
        return self.requests[-1][0]


def load_recording(path: Path) -> Recording:
    """A folder, or one of its files."""
    requests: dict[tuple[str, int, int, int], tuple[Header, Row]] = {}
    runs = []
    for file in sorted(path.glob(f"{FILE_PATTERN}*")) if path.is_dir() else [path]:
        for header, record in _records(file):
            if isinstance(record, Row):  # By identity, as a file may be there compressed too.
                key = header.engine, record.arrival, record.queued, record.finished
                requests[key] = header, record
            else:
                runs.append((header, record.steps))
    if not requests:
        raise UserError(f"{path}: no request is recorded yet; each is written once it has ended")
    if len(models := {header.model for header, _ in requests.values()}) > 1:
        names = " and ".join(map(repr, sorted(models)))
        raise UserError(f"{path} holds recordings of {names}; give each model its own folder")
    return Recording(str(path), sorted(requests.values(), key=lambda each: each[1].arrival), runs)


def prefix_ids(header: Header, row: Row) -> dict[int, bytes]:
    """By the length of the prefix, in tokens."""
    size = header.hash_block_size
    return {
        blocks * size: row.prefix_ids[at * ID_BYTES : (at + 1) * ID_BYTES]
        for at, blocks in enumerate(named_blocks(row.blocks, row.cached_tokens // size, size))
    }


def _records(file: Path) -> Iterator[tuple[Header, Row | _StepRun]]:
    lines, header = Lines(file), None
    try:
        with closing(lines.read()) as text:
            # A server that was killed, or is still writing, leaves its last line unended.
            for line in (each for each in text if each.endswith("\n") and each.strip()):
                if header is None or '"kind"' in line:
                    header = _header(line)
                elif '"steps"' in line:
                    yield header, msgspec.json.decode(line, type=_StepRun)
                else:
                    yield header, _row(line, header)
    except (msgspec.DecodeError, RowError, RecursionError, UnicodeError) as error:
        raise UserError(f"{file}, line {lines.number}: {error}") from error


def _header(line: str) -> Header:
    if (version := msgspec.json.decode(line, type=_Version).format) != FORMAT:
        raise RowError(f"this release reads recordings of format {FORMAT}, not {version}")
    return msgspec.json.decode(line, type=Header)


def _row(line: str, header: Header) -> Row:
    row, size = msgspec.json.decode(line, type=Row), header.hash_block_size
    named = named_blocks(row.blocks, row.cached_tokens // size, size)
    if len(row.prefix_ids) != len(named) * ID_BYTES or row.blocks * size > row.prompt_tokens:
        raise RowError("prefix_ids and blocks do not fit the prompt")
    return row
