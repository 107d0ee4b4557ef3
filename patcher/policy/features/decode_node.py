"""Prompts that another server has computed, and whose KV this one loads.

A load is no work, but it cannot be preempted, and a decode that it crowds out must compute its
whole prompt again. So it starts only when it has a sequence, and everyone has room to go on.
Until then the other server holds its blocks, so nothing else keeps it waiting.
"""

from ..adaptive.planner import MAIN
from ..step.admission import Admission
from ..step.batch import PrefillBatch
from ..step.queue import Position
from ..vllm_view.release import Request
from .full import FullAdaptive

# Each answer is left room for this many more tokens, in which time others usually end.
_ROOM_TO_GROW = 128


class OnDecodeNode(FullAdaptive):
    # In this plan: the loads in progress, and the tokens of room left for those before it.
    _loading: list[Request]
    _growth: int | None

    def position(self, request: Request) -> Position:
        position = super().position(request)
        return position._replace(lane=MAIN) if self._release.is_remote(request) else position

    def plan(self, batch: PrefillBatch, admission: Admission) -> None:
        release = self._release
        self._loading, self._growth = release.remote_loads(), None
        # vLLM can be told to load ahead of free sequences. Those that have landed still go first.
        landed = sum(map(release.is_ready, release.waiting_with_blocks()))
        free = batch.free_sequences
        batch.free_sequences = max(free - len(self._loading), min(free, landed))
        batch.room.count_in(self._loading)
        super().plan(batch, admission)

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        usual = super().blocks_to_leave(request, batch)
        if not self._release.is_remote(request):
            return usual
        if self._growth is None:
            self._growth = sum(map(_growth, (*self._scheduler.running, *self._loading)))
        admitted = [chunk.request for chunk in batch.chunks if not chunk.running]
        tokens = self._growth + sum(map(_growth, (*admitted, request)))
        return max(usual, tokens * self._release.blocks_per_token)

    def _may_be_held(self, request: Request) -> bool:
        return not self._release.is_remote(request) and super()._may_be_held(request)


def _growth(request: Request) -> int:
    to_come = request.num_prompt_tokens + request.max_tokens - request.num_tokens
    return min(_ROOM_TO_GROW, to_come)
