"""Request logs: OpenAI request bodies, bare or under `body` beside an id and a time."""

import json
from collections.abc import Iterable

from patcher.workload.counting import BYTES_PER_TOKEN, Counter
from patcher.workload.prefix_index import PrefixIndex
from patcher.workload.readers.bodies import prompt_of
from patcher.workload.readers.fields import RowError, field_name, show, token_count
from patcher.workload.readers.json_rows import Row, parse_object
from patcher.workload.readers.lines import Lines
from patcher.workload.readers.rows import RowCollector
from patcher.workload.trace import Trace

DEFAULT_OUTPUT_TOKENS = 256
_TIME_UNITS_S = {"timestamp_ms": 1e-3, "timestamp": 1.0}
_LOG_FIELDS = {"request_id", *_TIME_UNITS_S}


def is_row(row: Row) -> bool:
    return not row.keys().isdisjoint({"body", "messages", "prompt", "timestamp_ms"})


def read(
    name: str, rows: Iterable[Row], lines: Lines, counter: Counter, keep_bodies: bool
) -> Trace:
    index = PrefixIndex(counter.unit_bytes)
    collector = time_field = None
    for row in rows:
        row_time_field = next((field for field in _TIME_UNITS_S if field in row), None)
        if collector is None:
            time_field = row_time_field
            field = time_field or "timestamp_ms"
            collector = RowCollector(name, lines, field, _TIME_UNITS_S[field])
        if time_field is None:
            if row_time_field:
                raise RowError(f"{row_time_field}: the rows above have none; give all or none")
            collector.note("no timestamp_ms, so all arrive at once")
        body = _body(row)
        prompt, has_media = prompt_of(body)
        if has_media:
            collector.note("images or other media, whose tokens are not counted")
        encoded = counter.encode(prompt)
        collector.add(
            row.get(time_field) if time_field else 0,
            token_count(_tokens_in(len(encoded)), "prompt length"),
            _output_tokens(body, collector),
            index.add(encoded),
            request_id=row.get("request_id"),
            priority=body.get("priority", row.get("priority")),
            body=json.dumps(body) if keep_bodies else None,
        )
    assert collector is not None, "the format is detected from the first row"
    tree, renumbered = index.to_tree(lambda units: _tokens_in(units * counter.unit_bytes))
    return collector.finish(
        "request log", tree, renumbered, block_tokens=1, estimated=counter.estimated
    )


def _tokens_in(byte_count: int) -> int:
    return -(-byte_count // BYTES_PER_TOKEN)


def _body(row: Row) -> Row:
    if "body" not in row:
        if "messages" not in row and "prompt" not in row:
            raise RowError("body: missing, and the row has no messages or prompt of its own")
        return {key: value for key, value in row.items() if key not in _LOG_FIELDS}
    body = row["body"]
    if isinstance(body, str):  # Gateways often log the body as a string.
        body = parse_object(body, "body: expected a JSON object")
    if not isinstance(body, dict):
        raise RowError(f"body: expected an object, found {show(body)}")
    return {field_name(key): value for key, value in body.items()}


def _output_tokens(body: Row, collector: RowCollector) -> int:
    for field in ("max_completion_tokens", "max_tokens"):
        if body.get(field) is not None:
            return token_count(body[field], field, minimum=0)
    collector.note(f"no max_tokens, counted as {DEFAULT_OUTPUT_TOKENS} output tokens")
    return DEFAULT_OUTPUT_TOKENS
