"""The few settings that `plan` tries on a fleet. `tune` searches more finely."""

from dataclasses import dataclass

from patcher.knobs.table import BUDGET, KV_OFFLOAD, LONG_THRESHOLD, TARGET_ITL
from patcher.knobs.vllm_flags import CACHE_WINDOW, FAIR_THRESHOLD, PREFILL_HOLD
from patcher.sim.tuning.candidate import Candidate
from patcher.sim.tuning.space import Axis, families
from patcher.sim.tuning.trials import Problem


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
    return [{}, {TARGET_ITL: 0.85 * (problem.targets.tpot_ms or 0)}]
