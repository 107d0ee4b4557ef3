"""Spares a full KV cache the same refused prompts in every step."""

from .batch import PrefillBatch
from .compat import Release, Scheduler
from .lineup import MOST_LOOKED_AT
from .queue import WaitingQueue
from .reasons import Reason

# The room set aside for the decodes is an estimate, and may shrink with no other change.
_RETRY_EVERY_STEPS = 8


class Standstill:
    def __init__(self, scheduler: Scheduler, release: Release) -> None:
        self._scheduler = scheduler
        self._release = release
        # By id, so that an aborted request is not kept.
        self._blocked: list[str] = []
        # What the last plan that was made in full started from.
        self._state: object = None
        self._free_blocks = self._step = 0

    def lasts(self, batch: PrefillBatch, queue: WaitingQueue) -> bool:
        """If the last plan's refusals still stand, repeats them in the batch."""
        scheduler = self._scheduler
        is_quiet = not (batch.running or batch.taken or batch.blocked or batch.closed)
        if not is_quiet or queue.holds or not scheduler.running or any(self._release.other_queues):
            self._state = None
            return False
        heads = [[key for key, _ in lane[:MOST_LOOKED_AT]] for lane in queue.lanes]
        state = (heads, len(queue), len(scheduler.running), self._release.takes_new_requests())
        free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        if (
            self._blocked
            and state == self._state
            and all(name in scheduler.requests for name in self._blocked)
            and free_blocks <= self._free_blocks
            and batch.step_number < self._step + _RETRY_EVERY_STEPS
        ):
            batch.blocked = [scheduler.requests[name] for name in self._blocked]
            batch.closed = Reason.KV_ROOM
            return True
        self._state, self._free_blocks, self._step = state, free_blocks, batch.step_number
        return False

    def note(self, batch: PrefillBatch, queue: WaitingQueue) -> None:
        """A plan has been made in full."""
        reasons = {batch.closed, *(hold.reason for hold in queue.holds.values())}
        lacks_room = not batch.chunks and reasons <= {None, Reason.KV_ROOM}
        self._blocked = [request.request_id for request in batch.blocked] if lacks_room else []
