"""Several runs' summaries side by side."""

from collections.abc import Iterator, Mapping, Sequence

from patcher.report.text import MISSING, format_number, format_share, format_table
from patcher.results.summary import GroupName, Metric, Statistic, Summary

_Row = tuple[str, list[str]]

_METRICS: dict[Metric, str] = {"ttft_ms": "TTFT", "itl_ms": "ITL", "tpot_ms": "TPOT"}
_OVERALL: tuple[Statistic, ...] = ("mean", "p50", "p99", "max")
_BY_LENGTH: tuple[Statistic, ...] = ("p50", "p99")


def format_comparison(summaries: Mapping[str, Summary]) -> str:
    header, *rows = comparison_rows(summaries)
    return "\n\n".join([format_table(header, rows), *target_lines(summaries)])


def comparison_rows(summaries: Mapping[str, Summary]) -> list[list[str]]:
    """A column for each named summary. Rows that none of them knows are left out."""
    runs = list(summaries.values())
    if len({run["short_tokens"] for run in runs}) != 1:
        raise ValueError("a comparison needs summaries that split short from long alike")
    rows = [*_outcome_rows(runs), *_latency_rows(runs, "all", _OVERALL, "")]
    if any(run["short"]["requests"] for run in runs) and any(r["long"]["requests"] for r in runs):
        rows += _length_rows(runs, "short", "Short prompts, up to")
        rows += _length_rows(runs, "long", "Long prompts, over")
    rows += _capacity_rows(runs)
    known = [[label, *cells] for label, cells in rows if set(cells) != {MISSING}]
    return [["", *summaries], *known]


def _outcome_rows(runs: Sequence[Summary]) -> Iterator[_Row]:
    yield "Times are", [run["times"] for run in runs]
    yield "Requests", [format_number(run["requests"]) for run in runs]
    yield "Failed", [format_number(run["failed"]) for run in runs]
    yield "Inside targets", [format_share(run["inside_targets"]) for run in runs]
    yield "Score", [MISSING if run["score"] is None else f"{run['score']:.3f}" for run in runs]


def _length_rows(runs: Sequence[Summary], group: GroupName, label: str) -> Iterator[_Row]:
    counts = [format_number(run[group]["requests"]) for run in runs]
    yield f"{label} {runs[0]['short_tokens']:,}", counts
    yield "  Inside targets", [format_share(run[group]["inside_targets"]) for run in runs]
    yield from _latency_rows(runs, group, _BY_LENGTH, "  ")


def _latency_rows(
    runs: Sequence[Summary], group: GroupName, statistics: Sequence[Statistic], indent: str
) -> Iterator[_Row]:
    for metric, name in _METRICS.items():
        distributions = [run[group][metric] for run in runs]
        for statistic in statistics:
            cells = [format_number(d[statistic] if d else None) for d in distributions]
            yield f"{indent}{name} {statistic}, ms", cells


def _capacity_rows(runs: Sequence[Summary]) -> Iterator[_Row]:
    rates = [run["throughput"] for run in runs]
    yield "Total time, s", [format_number(run["total_time_s"]) for run in runs]
    yield "Requests/s", [format_number(r["requests_per_s"] if r else None) for r in rates]
    yield "Output tokens/s", [format_number(r["output_tokens_per_s"] if r else None) for r in rates]
    yield "Prefix-cache hits", [format_share(run["cache_hit_share"]) for run in runs]
    yield "Preemptions", [format_number(run["preemptions"]) for run in runs]


def target_lines(summaries: Mapping[str, Summary]) -> Iterator[str]:
    names_by_targets: dict[str, list[str]] = {}
    for name, summary in summaries.items():
        if summary["targets"]:
            names_by_targets.setdefault(_describe_targets(summary["targets"]), []).append(name)
    for targets, names in names_by_targets.items():
        whose = "" if len(names) == len(summaries) else f" of {', '.join(map(repr, names))}"
        yield f"Targets{whose}: {targets}."


def _describe_targets(targets: Mapping[str, float | None]) -> str:
    limits = []
    if ttft := targets["ttft_ms"]:
        multiple = targets["alone_multiple"]
        allowance = f" + {multiple:g} x its time alone" if multiple else ""
        limits.append(f"TTFT at most {ttft:,.10g} ms{allowance}")
    if tpot := targets["tpot_ms"]:
        limits.append(f"TPOT at most {tpot:,.10g} ms")
    return ", ".join(limits)
