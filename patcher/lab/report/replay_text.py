"""A replay's result as text."""

from collections.abc import Iterator

from patcher.lab.client.outcome import ReplayDetails
from patcher.lab.report.comparison import format_comparison
from patcher.lab.report.tenant_text import format_tenants
from patcher.lab.report.text import format_number, printable
from patcher.lab.results import Summary

_ERRORS_SHOWN = 5
_NOTABLE_LAG_MS = 50


def format_replay(summary: Summary, details: ReplayDetails) -> str:
    remarks = "\n".join(map(printable, replay_remarks(summary, details)))
    runs = {details["model"]: summary}
    return "\n\n".join([format_comparison(runs), *format_tenants(runs), remarks])


def replay_remarks(summary: Summary, details: ReplayDetails) -> Iterator[str]:
    if details["interrupted"]:
        yield f"Interrupted: this result is partial. Requests not sent: {details['not_sent']:,}."
    elif details["not_sent"]:
        yield f"Requests not sent before the time limit: {details['not_sent']:,}."
    if lag := details["send_lag_ms"]:
        p50, p99, most = map(format_number, (lag["p50"], lag["p99"], lag["max"]))
        yield f"Delay in sending, included in TTFT: p50 {p50} ms, p99 {p99} ms, max {most} ms."
        if lag["p99"] > _NOTABLE_LAG_MS:
            yield "This client fell behind the trace; give it a core of its own."
    if summary["tenant_count"] and not details["tenant_header"]:
        yield "The server was not told the tenants; name its header with --tenant-header."
    if details["cut_short"]:
        yield (
            f"Answers shorter than the trace's: {details['cut_short']:,}. "
            "To make logged requests run to their max_tokens, pass --ignore-eos."
        )
    errors = list(summary["errors"].items())
    for cause, count in errors[:_ERRORS_SHOWN]:
        outcome = "refused" if cause.startswith(("HTTP 429", "HTTP 503")) else "failed"
        yield f"{count:,} {outcome}: {cause}"
    if others := sum(count for _, count in errors[_ERRORS_SHOWN:]):
        yield f"{others:,} failed for other causes, which --json lists."
