"""How good a setting is under each objective."""

from typing import NamedTuple

from patcher.lab.results.record import FLEX_TIER
from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.trials import Conditions, Problem, Trial, Trials
from patcher.serve.knobs.table import SEQUENCES

OBJECTIVES = ("share", "rate", "score", "goodput")
AS_GOOD = 0.99


class Merit(NamedTuple):
    """Larger is better, field by field: no figure makes up for a request that never ends."""

    completed: int
    value: float
    flex_per_s: float  # Of settings that serve the others as well, the one that does more of it.
    headroom: float

    def is_as_good(self, other: "Merit") -> bool:
        if not other.value:  # Where nothing meets the targets, nearer is better.
            return self >= other
        return (
            self.completed >= other.completed
            and self.value >= AS_GOOD * other.value
            and self.flex_per_s >= AS_GOOD * other.flex_per_s
        )


WORST = Merit(-1, 0.0, 0.0, 0.0)


def trial_merit(problem: Problem, trial: Trial | None) -> Merit:
    if trial is None:
        return WORST
    summary = trial.summary
    values = {"score": summary["score"], "goodput": summary["good_requests_per_s"]}
    value = values.get(problem.objective, summary["inside_targets"]) or 0.0
    flex = summary["classes"].get(FLEX_TIER) if value else None
    flex_per_s = (flex["requests_per_s"] or 0.0) if flex else 0.0
    # Counted down from the trace, as a time limit leaves some unsent. A refusal is only a miss.
    completed = len(problem.trace.requests) - (summary["failed"] - summary["refused"])
    return Merit(completed, value, flex_per_s, trial.headroom)


def holds(problem: Problem, trial: Trial | None) -> bool:
    return trial is not None and (trial.summary["inside_targets"] or 0.0) >= problem.share


def held_load(trials: Trials, candidate: Candidate, slowdown: float = 1.0) -> int | None:
    """The highest load at which the setting has been seen to hold the share."""
    loads = (
        conditions.load
        for conditions, trial in trials.finished[candidate].items()
        if conditions.slowdown == slowdown and holds(trials.problem, trial)
    )
    return max(loads, default=None)


def merit(trials: Trials, candidate: Candidate, slowdown: float = 1.0) -> Merit:
    """By the trials so far. For the rate objective, the value is in requests a second."""
    problem, finished = trials.problem, trials.finished[candidate]
    if candidate in trials.refused:
        return WORST
    if problem.objective != "rate":
        return trial_merit(problem, finished.get(Conditions(0, slowdown)))
    load, rate = held_load(trials, candidate, slowdown), 0.0
    if load is not None:
        requests = problem.trace.requests
        rate = len(requests) / requests[-1].arrival_s * Conditions(load).rate_multiple
    seen = (t for c, t in finished.items() if c.slowdown == slowdown and load in (None, c.load))
    return max((trial_merit(problem, trial) for trial in seen), default=WORST)._replace(value=rate)


def rank(trials: Trials, candidate: Candidate) -> tuple[Merit, int, int, tuple[str, ...]]:
    """Of equals, the one with more sequences, as it has room for traffic that the trace lacks."""
    sequences = candidate.settings.value(SEQUENCES) or trials.problem.machine.default_sequences
    return merit(trials, candidate), int(sequences), -len(candidate.key), candidate.key
