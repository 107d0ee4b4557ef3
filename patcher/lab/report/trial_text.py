"""The verdict and the table of `compare`, for a trial."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from patcher.lab.report.comparison import describe_targets
from patcher.lab.report.difference_text import GROUPS
from patcher.lab.report.simulation_text import format_knobs
from patcher.lab.report.text import MISSING, format_number, format_rate, format_share
from patcher.lab.results.summary import FORMAT
from patcher.lab.results.trial import CONFIDENCE, SHARES, Conclusion, Estimate
from patcher.lab.results.trial_evidence import (
    KEPT_UP,
    LATE_TIME,
    LATE_WAIT,
    LOST_CACHE,
    Evidence,
    Figure,
)

_TIMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL", "request_ms": "request time"}
_OTHERS = {
    "requests_per_s": "requests a second",
    "inside_targets": "good share",
    "answered": "share answered",
}
_CONTAMINATION = {
    LATE_WAIT: "{:.0%} of one arm's wait for first tokens fell after its blocks had ended",
    LATE_TIME: "{:.0%} of one arm's request time fell after its blocks had ended",
    KEPT_UP: "one arm leaves its backlog to the other (the policy kept up {:.2f} times as well)",
    LOST_CACHE: "{:.0%} of one arm's prompt work was lost cache of sessions that outlast a block",
}
_MOST_NAMED = 3


def policy_of(evidence: Evidence) -> str:
    return str(evidence.header.knobs.get("prefill_policy", "the policy"))


def trial_verdict(evidence: Evidence, conclusion: Conclusion) -> Iterator[str]:
    """The answer, and then who pays."""
    policy, estimates = policy_of(evidence), conclusion.estimates
    gains, losses = ([e for e in estimates if e.verdict == v] for v in ("better", "worse"))
    match conclusion.verdict:
        case "contaminated":
            causes = (_CONTAMINATION[c].format(x) for c, x in conclusion.contamination.items())
            yield f"No verdict, as the arms contaminate each other: {'; '.join(causes)}."
            yield "Try again under less load, or with more TRIAL_MINUTES, for longer blocks."
            return
        case "too early":
            yield f"Too early to say: {_still_needed(evidence, conclusion)}."
            return
        case "alike":
            yield f"No difference: {policy}'s mean TTFT and request time are within 5% of stock's."
            return
        case "better":
            yield f"Better than stock: under {policy}, {_listed(gains)}."
        case "worse":
            yield f"Worse than stock: under {policy}, {_listed(losses)}."
        case "mixed":
            yield f"Mixed: under {policy}, {_listed(gains)}, but {_listed(losses)}."
    payers = dict.fromkeys(_group(each.figure) for each in losses)
    unsure = [each for each in estimates if each.leaning == "worse" and not each.verdict]
    maybe = f" Not yet clear: {_listed(unsure)}." if unsure else ""
    yield f"Who pays: {', '.join(payers) or 'nobody, as far as is clear'}.{maybe}"


def trial_rows(evidence: Evidence, conclusion: Conclusion) -> list[list[str]]:
    policy, tokens = policy_of(evidence), evidence.short_tokens
    rows = [["", "stock", policy, "Ratio", f"{CONFIDENCE:.0%} interval", f"{policy} is"]]
    limits = {"short": f", up to {tokens:,}", "long": f", over {tokens:,}"}
    for group in dict.fromkeys(each.figure.group for each in conclusion.estimates):
        title = _group(Figure(group, "")) + limits.get(group, "")
        rows.append([title[0].upper() + title[1:], *[""] * 5])
        for each in (each for each in conclusion.estimates if each.figure.group == group):
            metric, (interval, verdict) = each.figure.metric, judged(each, conclusion)
            show = format_share if metric in SHARES else format_rate
            rows.append(
                [
                    f"  {_name(each.figure)}{', ms' * (metric in _TIMES)}",
                    *map(show, (each.stock, each.policy)),
                    format_number(each.ratio),
                    " to ".join(map(format_number, interval)) if interval else MISSING,
                    verdict or MISSING,
                ]
            )
    return rows


def judged(
    estimate: Estimate, conclusion: Conclusion
) -> tuple[tuple[float, float] | None, str | None]:
    """Its interval and its verdict. Arms that contaminate each other have neither."""
    return (None, None) if conclusion.contamination else (estimate.interval, estimate.verdict)


def trial_notes(evidence: Evidence, conclusion: Conclusion) -> Iterator[str]:
    counted = [block for block in evidence.blocks if block.is_counted]
    if counted:
        lengths = " or ".join(map(str, sorted({block.seconds for block in counted})))
        yield (
            f"Pairs of blocks: {conclusion.pairs}, of {lengths} s each, from "
            f"{_when(evidence.began + counted[0].start_s)}. The "
            f"{sum(len(block.requests) for block in counted):,} requests that arrived in the "
            "middle half of a block count, and times are adjusted for which arm drew the bursts."
        )
    yield from _endings(evidence)
    if evidence.out_of_step:
        yield (
            f"Pairs left out, as not every engine with requests ran them: {evidence.out_of_step}. "
            "Replicas that share load must share the recording's folder."
        )
    if evidence.has_other_trials:
        yield "An earlier trial with other settings is left out."
    yield f"Settings: {format_knobs(evidence.header.knobs)}."
    yield "The stock arm has the same budget and sequence count, so it is not stock tuned."
    if evidence.targets:
        yield f"A good request has {describe_targets(asdict(evidence.targets))}."
    else:
        yield "For the good share, give --ttft-ms or --tpot-ms."
    yield "The intervals hold all together, however often you look."


def trial_json(evidence: Evidence, conclusion: Conclusion, notes: list[str]) -> dict[str, object]:
    figures = [
        each.figure._asdict()
        | {"stock": each.stock, "policy": each.policy, "ratio": each.ratio}
        | dict(zip(("interval", "verdict"), judged(each, conclusion), strict=True))
        for each in conclusion.estimates
    ]
    blocks = [
        {
            "start": round(evidence.began + block.start_s),
            "seconds": block.seconds,
            "arm": "stock" if block.is_stock else "policy",
            "requests": len(block.requests),
            "counted": block.is_counted,
        }
        for block in evidence.blocks
    ]
    return {
        "format": FORMAT,
        "times": "measured",
        "outcome": conclusion.verdict,
        "verdict": list(trial_verdict(evidence, conclusion)),
        "confidence": CONFIDENCE,
        "pairs": conclusion.pairs,
        "more_minutes": _more_minutes(evidence, conclusion),
        "knobs": evidence.header.knobs,
        "targets": evidence.targets and asdict(evidence.targets),
        "short_tokens": evidence.short_tokens,
        "notes": notes,
        "figures": figures,
        "blocks": blocks,
    }


def label(figure: Figure) -> str:
    return _name(figure) if figure.group == "all" else f"{_name(figure)} of {_group(figure)}"


def _endings(evidence: Evidence) -> Iterator[str]:
    last = {header.engine: event for header, event in evidence.events}
    for why, at in {e.trial: e.at for e in sorted(last.values(), key=lambda e: e.at)}.items():
        if why == "started":
            yield f"The trial from {_when(at)} still runs, unless its server was killed."
        else:
            yield f"The trial ended at {_when(at)}, as {why}."


def _still_needed(evidence: Evidence, conclusion: Conclusion) -> str:
    if conclusion.pairs < 2:
        return "it takes at least seven pairs of blocks with traffic, and usually twice that"
    if (minutes := _more_minutes(evidence, conclusion)) is None:
        return "the requests vary too much to tell how much longer it needs"
    longer = f"{minutes} min" if minutes < 120 else f"{minutes / 60:,.0f} hours"
    return f"it needs about {longer} more of such traffic, if the arms stay as far apart as now"


def _more_minutes(evidence: Evidence, conclusion: Conclusion) -> int | None:
    pairs = conclusion.more_pairs
    return pairs and max(1, round(pairs * 2 * evidence.blocks[-1].seconds / 60))


def _listed(estimates: Iterable[Estimate]) -> str:
    """Those of all requests first."""
    ordered = sorted(estimates, key=lambda each: each.figure.group != "all")
    named = [
        f"{label(e.figure)} is {abs(e.ratio - 1):.0%} {'higher' if e.ratio > 1 else 'lower'}"
        for e in ordered[:_MOST_NAMED]
    ]
    more = len(ordered) - len(named)
    return ", ".join(named) + (f" (and {more} more)" if more else "")


def _name(figure: Figure) -> str:
    metric = figure.metric
    return f"{figure.statistic} {_TIMES[metric]}" if metric in _TIMES else _OTHERS[metric]


def _group(figure: Figure) -> str:
    return "flex work" if figure.group == "flex" else GROUPS.get(figure.group, figure.group)


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(seconds, 2**37)))
