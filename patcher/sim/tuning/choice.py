"""Choose among the settings tried, allowing for error in the cost model."""

from collections.abc import Iterable, Sequence

from patcher.sim.tuning.candidate import Candidate
from patcher.sim.tuning.merit import merit, rank
from patcher.sim.tuning.trials import Trials

SLOWER, FASTER = 1.2, 0.8
SLOWDOWNS = (1.0, SLOWER, FASTER)
# A setting survives the error if it stays this near the best finalist under each cost model.
_SURVIVES_WITHIN = 0.05
_AS_GOOD_WITHIN = 0.01


def ranked(trials: Trials, candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: rank(trials, candidate), reverse=True)


def choose(trials: Trials, finalists: Sequence[Candidate], slowdowns: Sequence[float]) -> Candidate:
    """The best that survives, or if none does, the one that falls least behind."""
    finalists = ranked(trials, finalists)
    most = merit(trials, finalists[0]).completed
    finalists = [each for each in finalists if merit(trials, each).completed == most]
    regrets = {
        each: max(_shortfall(trials, each, rival, slowdowns) for rival in finalists)
        for each in finalists
    }
    allowed = max(_SURVIVES_WITHIN, min(regrets.values()))
    return next(each for each in finalists if regrets[each] <= allowed)


def is_as_good(
    trials: Trials, candidate: Candidate, rival: Candidate, slowdowns: Sequence[float]
) -> bool:
    own, other = merit(trials, candidate), merit(trials, rival)
    if not other.value:  # Where nothing meets the targets, nearer is better.
        return own >= other
    shortfall = _shortfall(trials, candidate, rival, slowdowns)
    return own.completed >= other.completed and shortfall <= _AS_GOOD_WITHIN


def _shortfall(
    trials: Trials, candidate: Candidate, rival: Candidate, slowdowns: Sequence[float]
) -> float:
    """The largest fraction of the rival's value that the candidate lacks."""
    pairs = ((merit(trials, candidate, s).value, merit(trials, rival, s).value) for s in slowdowns)
    return max((1 - own / other for own, other in pairs if other), default=0.0)
