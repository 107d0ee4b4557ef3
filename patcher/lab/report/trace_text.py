"""A trace's description as text."""

from collections.abc import Iterator

from patcher.lab.report.text import format_number, format_share, format_table, paragraph, printable
from patcher.lab.workload.describe import Description
from patcher.lab.workload.spread import Spread
from patcher.lab.workload.trace import Trace

_ESTIMATED = "Token counts are estimated from the text; pass --tokenizer for exact ones."
_TENANT_HEADER = ("Tenant", "Requests", "Prompt tokens", "Output tokens")


def trace_heading(trace: Trace) -> str:
    """What any command says first about its trace, assumptions included."""
    kind = f"{trace.format}, synthetic" if trace.synthetic else trace.format
    count = len(trace.requests)
    lines = [
        f"{trace.name} ({kind}): {count:,} {'request' if count == 1 else 'requests'} "
        f"over {format_number(trace.requests[-1].arrival_s)} s",
        *_pacing_lines(trace),
        *([_ESTIMATED] if trace.estimated else []),
        *(f"Note: {note}." for note in trace.notes),
    ]
    return "\n".join(map(printable, lines))


def _pacing_lines(trace: Trace) -> Iterator[str]:
    if trace.concurrency:
        kind = "sessions" if any(request.session for request in trace.requests) else "requests"
        yield f"Closed loop: {kind} run {trace.concurrency:,} at a time, whatever their times."
    elif trace.is_closed_loop:
        yield "Turns wait for the answer before them, so their times depend on the server."
    if trace.time_limit_s:
        yield f"The run ends after {trace.time_limit_s:,g} s."


def format_description(description: Description) -> str:
    header, *rows = spread_rows(description)
    facts = description_facts(description)
    tenants = [
        [name, *map(format_number, (own["requests"], own["prompt_tokens"], own["output_tokens"]))]
        for name, own in description["tenants"].items()
    ]
    return "\n\n".join(
        [
            "\n".join(f"{label:<17}{fact}" for label, fact in facts.items()),
            format_table(header, rows),
            *([format_table(_TENANT_HEADER, tenants)] if tenants else []),
            *map(paragraph, description["findings"]),
        ]
    )


def spread_rows(description: Description) -> list[list[str]]:
    rows = [
        [label, *map(format_number, (s["min"], s["p50"], s["p95"], s["max"]))]
        for label, s in _spreads(description).items()
    ]
    return [["", "min", "p50", "p95", "max"], *rows]


def description_facts(description: Description) -> dict[str, str]:
    waves, conversations = description["waves"], description["conversations"]
    prefix, long = description["reusable_prefix"], description["long"]
    facts = {
        "Arrivals": f"{format_number(description['requests_per_s'])} a second on average, "
        f"{description['peak_requests_per_s']:,} in the busiest second",
        "Waves": f"{waves['count']:,}" if waves else "none",
        "Conversations": "not recorded",
        "Reusable prefix": "not recorded",
        f"Over {long['threshold']}": f"{long['by_whole_length']:,} by whole length, "
        f"{long['by_uncached_length']:,} by uncached length",
    }
    if prefix:
        blocks = f", in blocks of {prefix['block_tokens']}" if prefix["block_tokens"] > 1 else ""
        facts["Reusable prefix"] = f"{format_share(prefix['share'])} of prompt tokens{blocks}"
        facts["Conversations"] = (
            f"{conversations['count']:,} of two turns or more" if conversations else "none"
        )
    if sessions := description["sessions"]:
        facts["Sessions"] = f"{sessions['count']:,}"
    if tenants := description["tenant_count"]:
        facts["Tenants"] = f"{tenants:,}"
    if classes := description["classes"]:
        facts["Classes"] = printable(", ".join(f"{n:,} {name}" for name, n in classes.items()))
    if needed := description["working_set"]:
        is_part = needed["requests"] < description["requests"]
        part = f", in the first {needed['requests']:,} requests" if is_part else ""
        facts["Working set"] = f"{needed['tokens']:,} tokens{part}"
        facts["KV cache"] = (
            f"{needed['kv_tokens']:,} tokens (--kv-tokens), which keep "
            f"{format_share(needed['hit_share'])} of prompt tokens"
        )
    return facts


def _spreads(description: Description) -> dict[str, Spread]:
    spreads = {"Prompt tokens": description["prompt_tokens"]}
    if prefix := description["reusable_prefix"]:
        spreads["  reusable"] = prefix["tokens"]
        spreads["  uncached"] = description["uncached_tokens"]
    spreads["Output tokens"] = description["output_tokens"]
    if conversations := description["conversations"]:
        spreads["Turns in a conversation"] = conversations["turns"]
        spreads["Tokens added by a turn"] = conversations["growth_tokens"]
    if sessions := description["sessions"]:
        spreads["Turns in a session"] = sessions["turns"]
        if sessions["think_s"]:
            spreads["Pause before a turn, s"] = sessions["think_s"]
    if waves := description["waves"]:
        spreads["Requests in a wave"] = waves["size"]
        spreads["Spacing in a wave, ms"] = waves["spacing_ms"]
        spreads["Gap between waves, ms"] = waves["gap_ms"]
    return spreads
