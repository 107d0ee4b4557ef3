"""What a trial without a verdict needs: more minutes, or less load."""

import math

from patcher.lab.results.trial import Conclusion
from patcher.lab.results.trial_evidence import KEPT_UP, LATE_TIME, Evidence
from patcher.policy.recorder.layout import FEWEST_BLOCKS, REQUEST_TIMES_IN_A_BLOCK, SHORTEST_BLOCK_S

# The share of a server's capacity at which its queue should clear within a block.
_SAFE_LOAD = 0.8
# Work arrives unevenly, so an arm that gets through this much of it is not falling behind.
_KEEPS_UP = 0.9


def more_minutes(evidence: Evidence, conclusion: Conclusion) -> int | None:
    """Until a verdict, should the arms stay as far apart as now. None if that is not known."""
    pairs = conclusion.more_pairs
    return pairs and _minutes_of(pairs, evidence)


def minutes_to_next_look(evidence: Evidence, conclusion: Conclusion) -> int:
    """Where `more_minutes` is not known: as long again, and at least a shortest whole trial."""
    return _minutes_of(max(conclusion.pairs, FEWEST_BLOCKS // 2 - conclusion.pairs), evidence)


def is_overloaded(evidence: Evidence, conclusion: Conclusion) -> bool:
    return KEPT_UP in conclusion.contamination or _kept_up(evidence) < _KEEPS_UP


def less_load(evidence: Evidence) -> float:
    """The share of the traffic to take away, in tenths."""
    return min(0.9, round(1 - _SAFE_LOAD * _kept_up(evidence), 1))


def minutes_for_longer_blocks(evidence: Evidence) -> int | None:
    """The `TRIAL_MINUTES` that gives slow requests room to end in their block.

    None if it was not the trial's length that kept the blocks short.
    """
    request_s = evidence.cells[LATE_TIME][..., 1].sum() / len(evidence.requests)
    block_s: int = 2 ** math.ceil(math.log2(max(1.0, REQUEST_TIMES_IN_A_BLOCK * request_s)))
    if block_s <= evidence.blocks[-1].seconds:
        return None
    return math.ceil(FEWEST_BLOCKS * block_s / 60)


def _kept_up(evidence: Evidence) -> float:
    """The share of the arriving prompt work that the slower arm got through."""
    arms = evidence.cells[KEPT_UP].sum(axis=0)
    return min((float(done / arrived) for done, arrived in arms if done < arrived), default=1.0)


def _minutes_of(pairs: int, evidence: Evidence) -> int:
    block_s = evidence.blocks[-1].seconds if evidence.blocks else SHORTEST_BLOCK_S
    return max(1, round(pairs * 2 * block_s / 60))
