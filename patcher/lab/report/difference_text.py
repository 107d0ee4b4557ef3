"""The verdict and the table of `compare`."""

from collections.abc import Iterator, Sequence

from patcher.lab.report.comparison import METRICS, length_limit
from patcher.lab.report.text import MISSING, format_number, format_share
from patcher.lab.results.differences import CONFIDENCE, Difference, Figure, has_same_settings
from patcher.lab.results.reported import ReportedRun

_SHARES = {"inside_targets": "share inside the targets", "failed": "share failed"}
GROUPS = {"all": "all requests", "short": "short prompts", "long": "long prompts"}
_WORDS = {"better": "is better", "worse": "is worse", "differs": "differs"}


def difference_verdict(
    differences: Sequence[Difference], a: ReportedRun, b: ReportedRun
) -> Iterator[str]:
    if has_same_settings(a, b):
        yield "A and B had the same settings, so what differs is the traffic, the machine or luck."
    if not any(each.interval for each in differences):
        yield (
            "No verdict: these files lack each request's times, or hold too few requests. "
            "Compare recordings, or the --json of replay or simulate."
        )
        return
    if not any(each.verdict in _WORDS for each in differences):
        yield "No clear difference between A and B."
    for verdict, words in _WORDS.items():
        by_group: dict[str, list[str]] = {}
        for each in differences:
            if each.verdict == verdict:
                change = f"{_name(each.figure)} {_change(each, each.b - each.a)}"
                by_group.setdefault(GROUPS.get(each.group, each.group), []).append(change)
        for group, changes in by_group.items():
            yield f"B {words} for {group}: {', '.join(changes)}."
    for each in differences:
        if each.figure == Figure("ttft_ms") and not each.interval:
            group, change = GROUPS.get(each.group, each.group), _change(each, each.b - each.a)
            yield f"Too few requests to judge {group}, whose mean TTFT changed by {change}."
    if "measured" in (a.summary["times"], b.summary["times"]):
        yield (
            "Traffic and machines drift between runs, so the settings may not be the cause. "
            "To be sure, run a trial: set TRIAL_MINUTES on the server."
        )


def difference_rows(differences: Sequence[Difference], short_tokens: int) -> list[list[str]]:
    rows = [["", "A", "B", "Change", f"{CONFIDENCE:.0%} interval", "B is"]]
    group = None
    for each in differences:
        if each.group != group:
            group = each.group
            title = GROUPS.get(group, group).capitalize() + length_limit(group, short_tokens)
            rows.append([title, *[""] * 5])
        show, unit = (format_share, "") if each.figure.is_share else (format_number, ", ms")
        ends = " to ".join(_change(each, end) for end in each.interval or ())
        cells = [show(each.a), show(each.b), _change(each, each.b - each.a), ends or MISSING]
        rows.append([f"  {_name(each.figure)}{unit}", *cells, each.verdict if ends else MISSING])
    return rows


def _name(figure: Figure) -> str:
    if figure.metric in METRICS:
        return f"{METRICS[figure.metric]} {figure.statistic}"
    return _SHARES[figure.metric]


def _change(difference: Difference, amount: float) -> str:
    if difference.figure.is_share:
        return f"{amount * 100:+.1f} pts"
    return f"{amount / difference.a:+.0%}" if difference.a else f"{amount:+,.1f} ms"
