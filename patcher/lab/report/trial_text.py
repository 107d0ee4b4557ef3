"""What `compare` shows below a trial's verdict: what was tried, the figures, and notes on them."""

import time
from collections.abc import Iterator
from dataclasses import asdict

from patcher.lab.report.comparison import TERMS, describe_targets, length_limit
from patcher.lab.report.simulation_text import format_knobs
from patcher.lab.report.text import MISSING, format_number, format_rate, format_share
from patcher.lab.report.trial_verdict import group_name, trial_verdict
from patcher.lab.results.summary import FORMAT
from patcher.lab.results.trial import CONFIDENCE, SHARES, Conclusion, Estimate
from patcher.lab.results.trial_advice import more_minutes
from patcher.lab.results.trial_evidence import Evidence, Figure

_TIMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL", "request_ms": "request time"}
_OTHERS = {
    "requests_per_s": "requests a second",
    "inside_targets": "inside targets",
    "answered": "share answered",
}


def trial_facts(evidence: Evidence) -> Iterator[str]:
    """So that the verdict can be forwarded, and still say what it is about."""
    yield f"Model: {evidence.header.model}, on vLLM {' and '.join(_releases(evidence))}."
    yield f"Settings: {format_knobs(evidence.header.knobs)}."
    if counted := evidence.counted:
        first, last = counted[0].start_s, counted[-1].start_s + counted[-1].seconds
        yield f"Dates: {_when(evidence.began + first)} to {_when(evidence.began + last)}."
    for why, at in {event.trial: event.at for event in evidence.last_events}.items():
        if why == "started":
            yield f"The trial began at {_when(at)}. It still runs, unless its server was killed."
        else:
            yield f"The trial ended at {_when(at)}, as {why}."


def trial_rows(evidence: Evidence, conclusion: Conclusion) -> list[list[str]]:
    policy, tokens = evidence.policy, evidence.short_tokens
    rows = [["", "stock", policy, "Ratio", f"{CONFIDENCE:.0%} interval", f"{policy} is"]]
    for group in dict.fromkeys(each.figure.group for each in conclusion.estimates):
        title = group_name(group) + length_limit(group, tokens)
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
                    verdict or ("not clear" if interval else MISSING),
                ]
            )
    return rows


def judged(
    estimate: Estimate, conclusion: Conclusion
) -> tuple[tuple[float, float] | None, str | None]:
    """Its interval and its verdict. Arms that contaminate each other have neither."""
    return (None, None) if conclusion.contamination else (estimate.interval, estimate.verdict)


def trial_notes(evidence: Evidence, conclusion: Conclusion) -> Iterator[str]:
    if conclusion.estimates:
        yield f"{TERMS} The ratio is {evidence.policy}'s figure divided by stock's."
    if any(judged(each, conclusion)[0] for each in conclusion.estimates):
        yield (
            f"With {CONFIDENCE:.0%} confidence, every true ratio lies in its interval. "
            "Looking at a running trial often does not weaken that."
        )
    if evidence.targets:
        yield f"Targets: {describe_targets(asdict(evidence.targets))}."
    else:
        yield "To see the share of requests that met your targets, add --ttft-ms or --tpot-ms."
    if counted := evidence.counted:
        lengths = " or ".join(map(str, sorted({block.seconds for block in counted})))
        yield (
            f"Each policy ran {conclusion.pairs} blocks of {lengths} s. The figures are for the "
            f"{len(evidence.requests):,} requests that arrived in the middle half of a block. "
            "With enough blocks, times are corrected for bursts that fell on one policy by chance."
        )
    if evidence.out_of_step:
        yield (
            f"Pairs of blocks left out, as a replica served requests without switching: "
            f"{evidence.out_of_step}. Give every replica the same trial and RECORD_TRACE folder."
        )
    if evidence.has_other_trials:
        yield "An earlier trial with other settings is left out."
    yield (
        "Stock ran with the same token budget and sequence count. "
        "Other settings might suit it better; `vllm-prefill tune` looks for them."
    )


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
        "verdict": trial_verdict(evidence, conclusion),
        "confidence": CONFIDENCE,
        "pairs": conclusion.pairs,
        "more_minutes": more_minutes(evidence, conclusion),
        "model": evidence.header.model,
        "vllm_versions": _releases(evidence),
        "knobs": evidence.header.knobs,
        "targets": evidence.targets and asdict(evidence.targets),
        "short_tokens": evidence.short_tokens,
        "notes": notes,
        "figures": figures,
        "blocks": blocks,
    }


def label(figure: Figure) -> str:
    return (
        _name(figure) if figure.group == "all" else f"{_name(figure)} of {group_name(figure.group)}"
    )


def _releases(evidence: Evidence) -> list[str]:
    """Trials with the same settings are pooled, even across an upgrade."""
    headers = [*(header for header, _ in evidence.events), evidence.header]
    return list(dict.fromkeys(header.vllm_version for header in headers))


def _name(figure: Figure) -> str:
    metric = figure.metric
    return f"{figure.statistic} {_TIMES[metric]}" if metric in _TIMES else _OTHERS[metric]


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(seconds, 2**37)))
