"""Prompts that another server has computed, and whose KV this one loads.

A load is no work, but it cannot be preempted, and a decode that it crowds out must compute its
whole prompt again. So a load starts only when it has a sequence, and everyone has room to go on.
"""

from ..adaptive.feature import Feature
from ..adaptive.planner import Adaptive
from ..step.batch import PrefillBatch
from ..vllm_view.release import Request, takes_remote_prompts

# Each answer is left room for this many more tokens. In that time others usually end.
_ROOM_TO_GROW = 128


class DecodeNode(Feature):
    def __init__(self, planner: Adaptive) -> None:
        self._scheduler, self._release = planner.scheduler, planner.release
        # For this plan: the loads in progress, and the tokens that they and the running may add.
        self._loading: list[Request] = []
        self._growth: int | None = None

    @staticmethod
    def is_wanted(planner: Adaptive) -> bool:
        return takes_remote_prompts(planner.scheduler)

    def before_plan(self, batch: PrefillBatch) -> None:
        release = self._release
        self._loading, self._growth = release.remote_loads(), None
        # vLLM can be told to load ahead of free sequences. Those that have landed still go first.
        landed = sum(map(release.is_ready, release.waiting_with_blocks()))
        free = batch.free_sequences
        batch.free_sequences = max(free - len(self._loading), min(free, landed))
        batch.room.count_in(self._loading)

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        if not self._release.is_remote(request):
            return 0.0
        if self._growth is None:
            self._growth = sum(map(_growth, (*self._scheduler.running, *self._loading)))
        admitted = [chunk.request for chunk in batch.chunks if not chunk.running]
        tokens = self._growth + sum(map(_growth, (*admitted, request)))
        return tokens * self._release.blocks_per_token


def _growth(request: Request) -> int:
    to_come = request.num_prompt_tokens + request.max_tokens - request.num_tokens
    return min(_ROOM_TO_GROW, to_come)
