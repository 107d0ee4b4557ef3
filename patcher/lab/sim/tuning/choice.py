"""Choose among the settings tried, allowing for error in the cost model."""

from collections.abc import Iterable, Sequence

from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.merit import merit, rank
from patcher.lab.sim.tuning.trials import Trials

SLOWER, FASTER = 1.2, 0.8
SLOWDOWNS = (1.0, SLOWER, FASTER)
# A setting survives the error if it stays this near the best finalist under each cost model.
SURVIVES_WITHIN = 0.05


def ranked(trials: Trials, candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: rank(trials, candidate), reverse=True)


def choose(trials: Trials, finalists: Sequence[Candidate], slowdowns: Sequence[float]) -> Candidate:
    """The best that survives, or else falls least behind, unless a simpler one is as good."""
    finalists = ranked(trials, finalists)
    most = merit(trials, finalists[0]).completed
    finalists = [each for each in finalists if merit(trials, each).completed == most]

    def regret(candidate: Candidate) -> float:
        return max(
            1 - merit(trials, candidate, slowdown).value / best if best else 0.0
            for slowdown in slowdowns
            for best in [max(merit(trials, each, slowdown).value for each in finalists)]
        )

    allowed = max(SURVIVES_WITHIN, min(map(regret, finalists)))
    steady = next(each for each in finalists if regret(each) <= allowed)
    ties = (each for each in finalists if merit(trials, each).is_as_good(merit(trials, steady)))
    return min([steady, *ties], key=lambda each: each.complexity)
