"""A trial's first lines, for a reader who reads no further: what happened, and what to do next."""

from collections.abc import Iterable, Iterator, Sequence

from patcher.lab.report.difference_text import GROUPS
from patcher.lab.results import trial_advice
from patcher.lab.results.trial import Conclusion, Estimate
from patcher.lab.results.trial_evidence import (
    KEPT_UP,
    LATE_TIME,
    LATE_WAIT,
    LOST_CACHE,
    Evidence,
)

_IN_FULL = {
    "ttft_ms": "{} time to first token",
    "tpot_ms": "{} time per output token",
    "itl_ms": "{} pause between tokens",
    "request_ms": "{} request time",
    "requests_per_s": "throughput",
    "inside_targets": "share of requests inside the targets",
    "answered": "share of requests answered",
}
# Of several causes, only the first is told, as it explains those below it.
_CAUSES = {
    LOST_CACHE: (
        "Conversations do not fit in the cache, so each policy paid for what the other evicted. "
        "Up to {:.0%} of the prompt work went to computing their history again."
    ),
    KEPT_UP: "The server was overloaded, so each policy inherited the other's queue.",
    LATE_WAIT: (
        "Requests were still queued when the server switched policies. "
        "Up to {:.0%} of their wait was spent under the other one."
    ),
    LATE_TIME: (
        "Requests were still running when the server switched policies. "
        "Up to {:.0%} of their time was spent under the other one."
    ),
}
_MOST_NAMED = 3
_END_THE_TRIAL = "Unset TRIAL_MINUTES, or a restart repeats the trial."


def trial_verdict(evidence: Evidence, conclusion: Conclusion) -> list[str]:
    match conclusion.verdict:
        case "contaminated":
            return list(_contaminated(evidence, conclusion))
        case "too early":
            return list(_too_early(evidence, conclusion))
        case "alike":
            return [
                f"No difference: with {evidence.policy}, mean time to first token and mean "
                "request time are within 5% of stock vLLM's.",
                f"Next: keep either; PROFILE=stock is the simpler. {_END_THE_TRIAL}",
            ]
    return list(_decided(evidence.policy, conclusion))


def group_name(group: str) -> str:
    return "flex work" if group == "flex" else GROUPS.get(group, group)


def _decided(policy: str, conclusion: Conclusion) -> Iterator[str]:
    estimates = conclusion.estimates
    gains, losses = ([e for e in estimates if e.verdict == v] for v in ("better", "worse"))
    payers = " and ".join(dict.fromkeys(group_name(each.figure.group) for each in losses))
    if not losses:
        yield f"Better than stock vLLM: with {policy}, {_listed(gains)}."
        action = f"keep {policy}."
    elif not gains:
        yield f"Worse than stock vLLM: with {policy}, {_listed(losses)}."
        action = "go back to stock, with PROFILE=stock and none of the policy's knobs."
    else:
        yield f"Mixed: with {policy}, {_listed(gains)}. But {_listed(losses)}."
        action = f"keep {policy} if that gain is worth the loss to {payers}. "
        action += "If not, set PROFILE=stock."
    yield f"Who pays: {payers or 'no loss is proven'}.{_possible_losses(estimates)}"
    yield f"Next: {action} {_END_THE_TRIAL}"


def _possible_losses(estimates: Sequence[Estimate]) -> str:
    unsure = [each for each in estimates if each.leaning == "worse" and not each.verdict]
    return f" So far {_listed(unsure)}, but that may be chance." if unsure else ""


def _too_early(evidence: Evidence, conclusion: Conclusion) -> Iterator[str]:
    yield (
        f"Too early to say: after {_length(round(evidence.minutes))} of traffic, "
        f"any difference between {evidence.policy} and stock vLLM may still be chance."
    )
    estimate = trial_advice.more_minutes(evidence, conclusion)
    minutes = estimate or trial_advice.minutes_to_next_look(evidence, conclusion)
    left = evidence.minutes_left
    if left and minutes <= left:
        yield f"Next: let the trial run, and look again in {_length(minutes)}."
    else:
        when = "Run" if left is None else "When this trial has ended, run"
        yield (
            f"Next: collect another {_length(minutes)} of traffic. {when} another with "
            f"TRIAL_MINUTES={minutes - (left or 0)} and the same settings. "
            "Their results are combined."
        )
    if estimate:
        yield "That should be enough if the difference stays as large as it looks now."
    else:
        yield "It is not yet known whether that will be enough."


def _contaminated(evidence: Evidence, conclusion: Conclusion) -> Iterator[str]:
    found = dict(conclusion.contamination)
    if trial_advice.is_overloaded(evidence, conclusion):
        found.setdefault(KEPT_UP, 1.0)
    cause = next(check for check in _CAUSES if check in found)
    yield f"No verdict: this trial could not tell {evidence.policy} and stock vLLM apart."
    yield _CAUSES[cause].format(found[cause])
    # In the same folder, it would be pooled with this one.
    again = "Next: run a new trial, in a new RECORD_TRACE folder, with"
    if cause == LOST_CACHE:
        yield (
            f"{again} at least {found[cause]:.0%} fewer conversations at a time, or with "
            "KV_OFFLOAD_GIB. To judge this load as it is, use `vllm-prefill simulate`."
        )
    elif cause != KEPT_UP and (minutes := trial_advice.minutes_for_longer_blocks(evidence)):
        yield f"{again} TRIAL_MINUTES={minutes} or more. A longer trial switches less often."
    else:
        yield f"{again} at least {trial_advice.less_load(evidence):.0%} less load on each replica."


def _listed(estimates: Iterable[Estimate]) -> str:
    """Those of all requests first."""
    ordered = sorted(estimates, key=lambda each: each.figure.group != "all")
    named = [_change(each) for each in ordered[:_MOST_NAMED]]
    if more := len(ordered) - len(named):
        return f"{', '.join(named)} ({more} more in the table)"
    return ", and ".join(filter(None, (", ".join(named[:-1]), named[-1])))


def _change(estimate: Estimate) -> str:
    figure, ratio = estimate.figure, estimate.ratio
    whose = "" if figure.group == "all" else f" of {group_name(figure.group)}"
    name = _IN_FULL[figure.metric].format(figure.statistic)
    return f"the {name}{whose} is {abs(ratio - 1):.0%} {'higher' if ratio > 1 else 'lower'}"


def _length(minutes: int) -> str:
    if minutes >= 120:
        return f"{minutes / 60:,.0f} hours"
    return "1 minute" if minutes == 1 else f"{minutes} minutes"
