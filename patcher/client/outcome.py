"""What a replay adds to the summary that it shares with a simulation."""

from typing import TypedDict

from patcher.client.replay import Replay
from patcher.client.server import Server
from patcher.results import Summary
from patcher.results.summarise import distribution
from patcher.results.summary import Distribution
from patcher.workload import Trace


class ReplayDetails(TypedDict):
    url: str
    model: str
    prompt_seed: int
    interrupted: bool
    not_sent: int
    cut_short: int
    send_lag_ms: Distribution | None
    tenant_header: str | None


def replay_details(
    run: Replay, trace: Trace, server: Server, model: str, prompt_seed: int
) -> ReplayDetails:
    return ReplayDetails(
        url=server.url,
        model=model,
        prompt_seed=prompt_seed,
        interrupted=run.interrupted,
        not_sent=len(trace.requests) - len(run.results),
        cut_short=run.cut_short,
        send_lag_ms=distribution([lag * 1000 for lag in run.send_lags_s]),
        tenant_header=server.tenant_header,
    )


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
