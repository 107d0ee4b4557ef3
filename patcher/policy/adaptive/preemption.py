"""Chooses how many requests to preempt for a prompt that lacks KV room."""

from collections.abc import Iterable

from ..vllm_view.release import Request, Scheduler
from ..vllm_view.room import own_blocks
from ..vllm_view.state import attempt_of


def enough_room(
    scheduler: Scheduler, prompt: Request, candidates: Iterable[Request]
) -> list[Request]:
    """As few of the candidates as free enough blocks, and none if all of them would not.

    If the prompt still cannot start, the victims come straight back. So that this does not repeat,
    each further try for one prompt takes at least twice as many.
    """
    attempt, victims = attempt_of(prompt), []
    missing = attempt.lacked_blocks - scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    for request in candidates:
        victims.append(request)
        missing -= own_blocks(scheduler, request)
        if missing <= 0 and len(victims) >= attempt.fewest_victims:
            attempt.fewest_victims = 2 ** len(victims).bit_length()
            return victims
    return []
