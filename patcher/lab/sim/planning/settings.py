"""The few settings that `plan` tries on a fleet. `tune` searches more finely."""

from dataclasses import dataclass
from math import inf

from patcher.lab.sim.job import Run
from patcher.lab.sim.planning.bounds import Bounds
from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.space import Axis, families
from patcher.lab.sim.tuning.trials import Problem
from patcher.serve.knobs.table import BUDGET, KV_OFFLOAD, LONG_THRESHOLD, TARGET_ITL
from patcher.serve.knobs.vllm_flags import CACHE_WINDOW, FAIR_THRESHOLD, PREFILL_HOLD

_OF_THE_TPOT_LIMIT = 0.9
# An arrival waits for the steps in flight, so a target must leave several in the TTFT limit.
_STEPS_IN_A_TTFT = 8
# The busiest replica's requests over the mean. vllm-router too takes this ratio for imbalance.
_UNEVEN = 1.5
_QUEUED_S = 1.0
_WORTH_A_TIER = 0.1  # Of the tokens computed.


@dataclass(frozen=True)
class Setting:
    routing: str
    host_tier: bool = False
    knobs: int = 0  # Which of the policy's few.
    window: bool = False
    hold: bool = True


def first_and_changes(policy: str, problem: Problem) -> tuple[Setting, list[dict[str, object]]]:
    changes: list[dict[str, object]] = []
    routings = ["power_of_two"]
    if problem.shares_prefixes:
        has_sessions = any(request.session for request in problem.trace.requests)
        # By prefix, sessions with one long system prompt would all go to one replica.
        routings = [*["consistent_hash"] * has_sessions, "cache_aware", *routings]
        changes += [{"routing": each} for each in routings[1:]]
        changes.append({"window": True})
    changes += [{"knobs": index} for index in range(1, len(_knobs(policy, problem)))]
    changes.append({"hold": False})
    if problem.shares_prefixes:  # Last, as its runs take several times as long.
        changes.append({"host_tier": True})
    return Setting(routings[0]), changes


def needless_changes(run: Run, bounds: Bounds) -> frozenset[str]:
    """Fields of `Setting` that cure something from which this run did not suffer."""
    suffers = {
        "routing": max(run.routed) * len(run.routed) > _UNEVEN * sum(run.routed),
        "window": any(
            (r.scheduled_s or r.cut_off_s or 0) - r.arrival_s > _QUEUED_S for r in run.results
        ),
        "host_tier": bounds.needless_share(run) > _WORTH_A_TIER,
    }
    return frozenset(name for name in suffers if not suffers[name])


def candidate_for(policy: str, problem: Problem, setting: Setting) -> Candidate:
    """What the policy, the release or the layout lacks is left out."""
    [family] = (each for each in families(problem) if each.policy == policy)
    values = _knobs(policy, problem)[setting.knobs]
    values |= {CACHE_WINDOW: setting.window, PREFILL_HOLD: setting.hold, FAIR_THRESHOLD: 1}
    values[KV_OFFLOAD] = setting.host_tier * (problem.host_memory_gib or 0)
    return family.candidate(family.nearest(values))


def _knobs(policy: str, problem: Problem) -> list[dict[Axis, float]]:
    usual = problem.machine.default_budget
    if policy == "stock":
        return [{BUDGET: usual / 4, LONG_THRESHOLD: usual / 32}, {BUDGET: usual / 16}, {}]
    # Steps as long as the TPOT limit allows read prompts most cheaply, so nothing is searched.
    target_ms = _OF_THE_TPOT_LIMIT * (problem.targets.tpot_ms or 0)
    is_short = _STEPS_IN_A_TTFT * target_ms <= (problem.targets.ttft_ms or inf)
    return [{TARGET_ITL: float(f"{target_ms:.3g}")} if is_short else {}]
