"""Adds the policy's notes to what data-parallel ranks tell each other after every step.

Ranks hang unless each gives as many numbers as the others. So that count is fixed when the engine
starts, whatever policy runs later, and nothing that can fail has a say in it.
"""

from typing import Any

from ..features.lock_step import UNDER_STOCK
from ..server.support import compares_notes

_SILENT = UNDER_STOCK.numbers()
_COUNT = len(_SILENT)


def join_ranks(scheduler: Any) -> None:
    if not compares_notes(scheduler.vllm_config):
        return
    collect, update = scheduler.collect_dp_state, scheduler.update_dp_state

    def collect_dp_state() -> list[float]:
        guarded = scheduler.prefill_policy
        return [*(collect() or ()), *((guarded and guarded.call(_notes)) or _SILENT)]

    def update_dp_state(scheduler_states: list[list[float]], all_idle: bool) -> None:
        if len(scheduler_states[0]) > _COUNT:
            update([row[:-_COUNT] for row in scheduler_states], all_idle)
        if guarded := scheduler.prefill_policy:
            rows = [row[-_COUNT:] for row in scheduler_states]
            guarded.call(lambda policy: _compare(policy, rows, all_idle))

    scheduler.collect_dp_state, scheduler.update_dp_state = collect_dp_state, update_dp_state


def _notes(policy: Any) -> list[float] | None:
    if policy.planner.config.policy != "adaptive":
        return None
    numbers = list(map(float, policy.planner.notes.numbers()))
    if len(numbers) != _COUNT:
        raise ValueError("the notes are of the wrong length")
    return numbers


def _compare(policy: Any, rows: list[list[float]], all_idle: bool) -> None:
    if policy.planner.config.policy == "adaptive":
        policy.planner.compare_notes(rows, all_idle)
