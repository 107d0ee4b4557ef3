"""Several runs' summaries side by side."""

from collections.abc import Iterator, Mapping, Sequence

from patcher.lab.report.text import MISSING, format_number, format_rate, format_share, format_table
from patcher.lab.results.summary import Group, Metric, Statistic, Summary, upgraded

_Row = tuple[str, list[str]]

METRICS: dict[Metric, str] = {"ttft_ms": "TTFT", "itl_ms": "ITL", "tpot_ms": "TPOT"}
TERMS = "TTFT is time to first token, ITL the pause between tokens, and TPOT mean time per token."
_SCORE = "Score is 1 if every request has the ideal times, and 0 if each is at its limit or over."
_OVERALL: tuple[Statistic, ...] = ("mean", "p50", "p90", "p99", "max")
_BY_GROUP: tuple[Statistic, ...] = ("p50", "p90", "p99")


def format_comparison(summaries: Mapping[str, Summary]) -> str:
    header, *rows = comparison_rows(summaries)
    return "\n\n".join([format_table(header, rows), "\n".join(legend(summaries))])


def comparison_rows(summaries: Mapping[str, Summary]) -> list[list[str]]:
    """A column for each named summary. Rows that none of them knows are left out."""
    runs = [upgraded(summary) for summary in summaries.values()]
    if len({run["short_tokens"] for run in runs}) != 1:
        raise ValueError("a comparison needs summaries that split short from long alike")
    rows = [*_outcome_rows(runs), *_latency_rows([run["all"] for run in runs], _OVERALL, "")]
    if any(run["short"]["requests"] for run in runs) and any(r["long"]["requests"] for r in runs):
        for group in ("short", "long"):
            title = f"{group.capitalize()} prompts{length_limit(group, runs[0]['short_tokens'])}"
            rows += _group_rows([run[group] for run in runs], title)
    for name in sorted({name for run in runs for name in run["classes"]}):
        rows += _class_rows([run["classes"].get(name) for run in runs], name)
    rows += [*_capacity_rows(runs), *_session_rows(runs)]
    known = [[label, *cells] for label, cells in rows if set(cells) != {MISSING}]
    return [["", *summaries], *known]


def length_limit(group: str, short_tokens: int) -> str:
    """What follows a group's name in a table. Only short and long prompts have a limit."""
    side = {"short": "up to", "long": "over"}.get(group)
    return f", {side} {short_tokens:,} tokens" if side else ""


def _outcome_rows(runs: Sequence[Summary]) -> Iterator[_Row]:
    yield "Times are", [run["times"] for run in runs]
    yield "Requests", [format_number(run["requests"]) for run in runs]
    yield "Failed", [format_number(run["failed"]) for run in runs]
    if refusals := any(run["refused"] for run in runs):
        yield "  Refused for overload", [format_number(run["refused"]) for run in runs]
    if any(run["unfinished"] for run in runs):
        yield "Unfinished at the end", [format_number(run["unfinished"]) for run in runs]
    yield "Inside targets", [format_share(run["inside_targets"]) for run in runs]
    if refusals:
        yield (
            "  Of those accepted",
            [format_share(r["all"]["accepted_inside_targets"]) for r in runs],
        )
    yield "Score", [MISSING if run["score"] is None else f"{run['score']:.3f}" for run in runs]


def _group_rows(groups: Sequence[Group | None], label: str) -> Iterator[_Row]:
    yield label, [format_number(g["requests"] if g else 0) for g in groups]
    yield "  Inside targets", [format_share(g["inside_targets"] if g else None) for g in groups]
    yield from _latency_rows(groups, _BY_GROUP, "  ")


def _class_rows(groups: Sequence[Group | None], name: str) -> Iterator[_Row]:
    yield from _group_rows(groups, f"Class {name}")
    if any(g and g["refused"] for g in groups):
        yield "  Refused", [format_number(g["refused"] if g else None) for g in groups]
    yield "  Requests/s", [format_rate(g["requests_per_s"] if g else None) for g in groups]


def _latency_rows(
    groups: Sequence[Group | None], statistics: Sequence[Statistic], indent: str
) -> Iterator[_Row]:
    for metric, name in METRICS.items():
        distributions = [group[metric] if group else None for group in groups]
        for statistic in statistics:
            cells = [format_number(d[statistic] if d else None) for d in distributions]
            yield f"{indent}{name} {statistic}, ms", cells


def _session_rows(runs: Sequence[Summary]) -> Iterator[_Row]:
    sessions = [run["sessions"] for run in runs]
    yield "Turns/s", [format_rate(s["turns_per_s"] if s else None) for s in sessions]
    yield "Sessions finished", [format_number(s["finished"] if s else None) for s in sessions]
    times = [s["time_s"] if s else None for s in sessions]
    yield "Session time mean, s", [format_number(t["mean"] if t else None) for t in times]
    yield "Session time p90, s", [format_number(t["p90"] if t else None) for t in times]


def _capacity_rows(runs: Sequence[Summary]) -> Iterator[_Row]:
    rates = [run["throughput"] for run in runs]
    yield "Total time, s", [format_number(run["total_time_s"]) for run in runs]
    yield "Requests/s", [format_rate(r["requests_per_s"] if r else None) for r in rates]
    yield "Good requests/s", [format_rate(run["good_requests_per_s"]) for run in runs]
    yield "Output tokens/s", [format_number(r["output_tokens_per_s"] if r else None) for r in rates]
    yield "Prefix-cache hits", [format_share(run["cache_hit_share"]) for run in runs]
    yield "Preemptions", [format_number(run["preemptions"]) for run in runs]


def headline(summaries: Mapping[str, Summary]) -> str:
    """The best run beside the first, which is the baseline."""
    shares = {k: share for k, s in summaries.items() if (share := s["inside_targets"]) is not None}
    ttfts = {k: ttft["p90"] for k, s in summaries.items() if (ttft := s["all"]["ttft_ms"])}
    if shares:
        best, first = max(shares, key=shares.__getitem__), next(iter(shares))
        own = f"{best} holds {format_share(shares[best])} of requests inside the targets"
        other = format_share(shares[first])
    elif ttfts:
        best, first = min(ttfts, key=ttfts.__getitem__), next(iter(ttfts))
        own = f"{best} has a p90 TTFT of {format_number(ttfts[best])} ms"
        other = f"{format_number(ttfts[first])} ms"
    else:
        return "No request was answered."
    if best != first:
        return f"{own}, against {other} for {first}."
    return f"{own}, and no other setting does better." if len(summaries) > 1 else f"{own}."


def legend(summaries: Mapping[str, Summary]) -> Iterator[str]:
    """What the rows of `comparison_rows` mean."""
    yield TERMS
    yield from target_lines(summaries)
    if any(summary["targets"] for summary in summaries.values()):
        yield "A request that meets every target is inside the targets, or good."
        yield _SCORE


def target_lines(summaries: Mapping[str, Summary]) -> Iterator[str]:
    names_by_targets: dict[str, list[str]] = {}
    for name, summary in summaries.items():
        if summary["targets"]:
            names_by_targets.setdefault(describe_targets(summary["targets"]), []).append(name)
    for targets, names in names_by_targets.items():
        whose = "" if len(names) == len(summaries) else f" of {', '.join(map(repr, names))}"
        yield f"Targets{whose}: {targets}."


def describe_targets(targets: Mapping[str, float | None]) -> str:
    limits = []
    if ttft := targets["ttft_ms"]:
        multiple = targets["alone_multiple"]
        allowance = f" + {multiple:g} x its TTFT on an idle server" if multiple else ""
        limits.append(f"TTFT at most {ttft:,.10g} ms{allowance}")
    if tpot := targets["tpot_ms"]:
        limits.append(f"TPOT at most {tpot:,.10g} ms")
    return ", ".join(limits)
