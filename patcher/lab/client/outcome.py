"""What a replay adds to the summary that it shares with a simulation."""

from typing import TypedDict

from patcher.lab.results.summary import Distribution, Summary


class ReplayDetails(TypedDict):
    url: str
    model: str
    prompt_seed: int
    interrupted: bool
    not_sent: int
    cut_short: int
    send_lag_ms: Distribution | None
    tenant_header: str | None


def gate_failure(summary: Summary, fail_under: float | None) -> str | None:
    """Why the run should fail a CI job, if it should."""
    ended = summary["requests"] - summary["unfinished"]
    completed = ended - summary["failed"]
    if not completed:
        return "no request completed"
    inside = summary["inside_targets"]
    share = completed / ended if inside is None else inside
    if fail_under is None or share >= fail_under:
        return None
    outcome = "completed" if inside is None else "were inside the targets"
    return f"{share:.2%} of requests {outcome}, under the required {fail_under:.2%}"
