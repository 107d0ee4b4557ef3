"""Adds the policy's notes to what data-parallel ranks tell each other after every step.

Ranks hang unless each gives as many numbers as the others. So that count is fixed when the engine
starts, whatever policy runs later, and nothing that can fail has a say in it.
"""

from typing import Any

from ..features.lock_step import UNDER_STOCK, LockStep
from ..vllm_view.ranks import compares_notes

_SILENT = UNDER_STOCK.numbers()
_COUNT = len(_SILENT)
# vLLM's prefill hold weighs a prompt's wait against the pause that its chunk causes, and assumes
# chunks of the whole budget. Ours pause decodes far less, so the wait counts this many times more.
_TTFT_WEIGHT = 4


def join_ranks(scheduler: Any) -> None:
    config = scheduler.vllm_config
    if not compares_notes(config):
        return
    from vllm.v1.core.sched.dp_prefill_hold import ROW_SIZE, PrefillHold

    # Where vLLM would allow its hold, `adaptive` has it without being asked. Stock does not.
    rivals = (
        config.parallel_config.pipeline_parallel_size,
        scheduler.scheduler_config.prefill_schedule_interval,
    )
    if is_our_hold := scheduler.prefill_hold is None and max(rivals) == 1:
        hold = PrefillHold(scheduler)
        hold.policy.ttft_weight *= _TTFT_WEIGHT
        scheduler.prefill_hold = hold
    collect, update = scheduler.collect_dp_state, scheduler.update_dp_state

    def collect_dp_state() -> list[float]:
        row, guarded = collect() or [0.0] * ROW_SIZE, _under_adaptive(scheduler)
        numbers = guarded and guarded.call(lambda policy: _with_notes(row, policy.planner))
        return numbers or [*row, *_SILENT]

    def update_dp_state(scheduler_states: list[list[float]], all_idle: bool) -> None:
        update([row[:ROW_SIZE] for row in scheduler_states], all_idle)
        if guarded := _under_adaptive(scheduler):
            rows = [row[ROW_SIZE:] for row in scheduler_states]
            guarded.call(
                lambda policy: policy.planner.feature(LockStep).compare_notes(rows, all_idle)
            )
        elif is_our_hold:
            scheduler.prefill_hold.hold = False

    scheduler.collect_dp_state, scheduler.update_dp_state = collect_dp_state, update_dp_state


def _under_adaptive(scheduler: Any) -> Any:
    guarded = scheduler.prefill_policy
    return (
        guarded
        if scheduler.scheduler_config.prefill_policy == "adaptive" and guarded and guarded.policy
        else None
    )


def _with_notes(row: Any, planner: Any) -> list[float]:
    numbers = list(map(float, (*row, *planner.feature(LockStep).notes.numbers())))
    if len(numbers) != len(row) + _COUNT:
        raise ValueError("the notes are of the wrong length")
    return numbers
