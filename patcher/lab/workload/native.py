"""This project's own trace file: lengths and prefix structure to the token, and no text."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from patcher.files import write_lines
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.readers.fields import RowError, duration, flag, integer, show, token_count
from patcher.lab.workload.readers.json_rows import Row
from patcher.lab.workload.readers.lines import Lines
from patcher.lab.workload.readers.rows import RowCollector, labels
from patcher.lab.workload.readers.times import TimeColumn
from patcher.lab.workload.trace import Request, Trace

KIND = "vllm-prefill trace"
FORMAT = 3
# The format that added each field. The oldest that will do is written, for older releases to read.
_ADDED = {
    **dict.fromkeys(("session", "after", "think_s"), 2),
    **dict.fromkeys(("service_tier", "target_ttft_ms", "target_itl_ms"), 2),
    **dict.fromkeys(("tenant", "prompt_logprobs"), 3),
}


def export_trace(trace: Trace, path: Path, *, overwrite: bool = False) -> None:
    write_lines(path, map(json.dumps, _rows(trace)), overwrite=overwrite)


def _rows(trace: Trace) -> Iterator[dict[str, Any]]:
    yield {
        "kind": KIND,
        "format": max(
            (_ADDED[name] for r in trace.requests for name in _added_fields(r)), default=1
        ),
        "synthetic": trace.synthetic,
        "estimated": trace.estimated,
        "block_tokens": trace.block_tokens,
    }
    tree = trace.prefixes
    written: set[str] = set()
    for request in trace.requests:
        if request.after:  # A slice may have lost the turn before.
            request = request._replace(after=tuple(id_ for id_ in request.after if id_ in written))
        if request.session:
            written.add(request.id)
        yield {
            "request_id": request.id,
            "arrival_s": request.arrival_s,
            "prompt_tokens": request.prompt_tokens,
            "output_tokens": request.output_tokens,
            "priority": request.priority,
            "segments": [[node, tree.end[node]] for node in tree.path(request.prefix_node)],
            **_added_fields(request),
        }


def _added_fields(request: Request) -> dict[str, Any]:
    return {name: value for name in _ADDED if (value := getattr(request, name))}


def is_header(row: Row) -> bool:
    return row.get("kind") == KIND


def read(name: str, header: Row, rows: Iterable[Row], lines: Lines) -> Trace:
    if integer(header.get("format"), "format") not in range(1, FORMAT + 1):
        raise RowError(f"format: this release reads 1 to {FORMAT}, not {show(header['format'])}")
    block = header.get("block_tokens")
    block_tokens = None if block is None else token_count(block, "block_tokens")
    collector = RowCollector(name, lines, TimeColumn("arrival_s", "s"))
    tree = PrefixTree()
    known: dict[tuple[int, int], int] = {}
    turns: dict[tuple[str, str], int] = {}
    for row in rows:
        extras = labels(row)
        if flag(row, "prompt_logprobs"):
            extras["prompt_logprobs"] = True
        if row.get("after"):
            after = _earlier_turns(row["after"], extras.get("session", ""), turns)
            extras |= {"after": after, "think_s": duration(row, "think_s")}
        number = collector.add(
            row.get("arrival_s"),
            token_count(row.get("prompt_tokens"), "prompt_tokens"),
            token_count(row.get("output_tokens"), "output_tokens"),
            _last_node(row.get("segments", []), tree, known),
            request_id=row.get("request_id"),
            priority=row.get("priority"),
            **extras,
        )
        if extras.get("session"):
            turns[extras["session"], str(row.get("request_id"))] = number
    return collector.finish(
        KIND,
        tree,
        block_tokens=block_tokens,
        synthetic=flag(header, "synthetic"),
        estimated=flag(header, "estimated"),
    )


def _earlier_turns(ids: object, session: str, turns: dict[tuple[str, str], int]) -> list[int]:
    if not isinstance(ids, list) or any((session, str(id_)) not in turns for id_ in ids):
        raise RowError(f"after: expected ids of earlier rows of its session, found {show(ids)}")
    return [turns[session, str(id_)] for id_ in ids]


def _last_node(segments: object, tree: PrefixTree, known: dict[tuple[int, int], int]) -> int:
    if not isinstance(segments, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in segments
    ):
        raise RowError(f"segments: expected a list of [id, end] pairs, found {show(segments)}")
    node = ROOT
    for segment_id, segment_end in segments:
        key, end = (node, integer(segment_id, "segments")), integer(segment_end, "segments")
        if not tree.end[node] < end < 2**31:
            raise RowError(f"segments: the end {end} is out of order or out of range")
        if key not in known:
            known[key] = tree.extend(node, end)
        node = known[key]
        if tree.end[node] != end:
            raise RowError(f"segments: {key[1]} ends at {end} here and {tree.end[node]} earlier")
    return node
