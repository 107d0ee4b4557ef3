"""The highest request rate at which a setting holds the share."""

from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.climber import Climber
from patcher.lab.sim.tuning.merit import holds
from patcher.lab.sim.tuning.trials import LOAD_STEPS_PER_DOUBLING, Conditions, Trials

MOST_LOAD = 6 * LOAD_STEPS_PER_DOUBLING
_ROUNDS = 2
# Just past the limit, the share tells settings apart.
_PROBE_ABOVE = 2


async def find_highest_load(
    trials: Trials, candidate: Candidate, slowdown: float = 1.0, guess: int = 0, stride: int = 16
) -> int:
    """Gallops from `guess`, then bisects. Gives -MOST_LOAD - 1 if no load holds."""
    good, bad = -MOST_LOAD - 1, MOST_LOAD + 1
    load = guess
    while bad - good > 1:
        load = min(max(load, good + 1), bad - 1)
        if holds(trials.problem, await trials.run(candidate, Conditions(load, slowdown))):
            good, load = load, load + stride
        else:
            bad, load = load, load - stride
        stride *= 2
        if good >= -MOST_LOAD and bad <= MOST_LOAD:
            load = (good + bad) // 2
    return good


async def raise_rate(trials: Trials, climber: Climber, runs: int) -> Climber:
    """Bisecting every setting would take six runs each. Climb at the limit, then move it."""
    load = await find_highest_load(trials, climber.best)
    for _ in range(_ROUNDS):
        climber = climber.under(Conditions(min(load + _PROBE_ABOVE, MOST_LOAD)))
        await climber.climb(max(1, runs // _ROUNDS))
        load = await find_highest_load(
            trials, climber.best, guess=climber.conditions.load, stride=2
        )
        await trials.run(climber.best)  # The report compares settings at the trace's own rate.
    return climber
