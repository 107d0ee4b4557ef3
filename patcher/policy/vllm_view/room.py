"""The KV blocks that one step's admissions may take."""

from bisect import bisect_left
from collections.abc import Iterable

from .decodes import Decodes
from .release import Release, Request, Scheduler


class Room:
    def __init__(
        self, scheduler: Scheduler, release: Release, decodes: Decodes, prefilling: list[Request]
    ) -> None:
        self._scheduler = scheduler
        self._release = release
        self._decodes = decodes
        self._prefilling = prefilling
        self._pool = scheduler.kv_cache_manager.block_pool
        self._admitted: list[Request] = []
        # Worked out only if it is needed.
        self._free: float | None = None
        self._for_passers = float("inf")

    def try_reserve(self, request: Request, blocks: int, steps: float, leave: float) -> bool:
        """Takes room for a whole prompt, if the decodes can still grow for that many steps.

        `leave` is how many blocks must stay free besides.
        """
        free = self._spare() - blocks
        # A prefix that it shares stays taken when its other readers have ended.
        in_the_end = max(blocks, self._blocks(request.num_tokens))
        # With nothing running no room will free up, so vLLM's own check has the last word.
        if (self._scheduler.running or self._admitted) and (
            free < leave
            or in_the_end > self._for_passers
            # Twice, so that the prompt can go on decoding for as long as it took to read.
            or self._outgrows(free, 2 * steps)
        ):
            return False
        self._free = free
        self._for_passers -= in_the_end
        self._admitted.append(request)
        return True

    def count_in(self, loads: list[Request]) -> None:
        """Requests that have blocks and will run, so that room will free up."""
        self._admitted += loads

    def free_share(self) -> float:
        return float(self._spare() / self._pool.num_gpu_blocks) if self._scheduler.running else 1.0

    def runs_out_within(self, steps: float) -> bool:
        """Whether the decodes would take the blocks that the running prefills are owed."""
        if steps <= 1:
            return False
        owed = sum([r.num_tokens - r.num_computed_tokens for r in self._prefilling])
        tokens = owed + steps * self._decodes.tokens
        if self._free is None and self._blocks(2 * tokens) < self._pool.get_num_free_blocks():
            return False
        return self._outgrows(self._spare(), steps)

    def keep_for(self, request: Request, blocks: int) -> bool:
        """Limits later arrivals to the blocks that an overdue `request` will not need.

        It can then start once the earlier arrivals have ended. False if no later one may start.
        """
        owners = (*self._scheduler.running, *self._admitted)
        tokens = sum([r.num_tokens for r in owners if r.arrival_time > request.arrival_time])
        # Sliding windows and recurrent states take blocks too, so go by what all of them take.
        taken = self._pool.num_gpu_blocks - self._spare()
        later = taken * tokens / max(1, sum([r.num_tokens for r in owners]))
        later = max(later, self._blocks(tokens))
        whole = max(blocks, self._blocks(request.num_tokens))
        self._for_passers = min(self._for_passers, self._pool.num_gpu_blocks - whole - later)
        return self._spare() + later < blocks and self._for_passers > 0

    def _spare(self) -> float:
        """Free blocks, less what admitted prompts still need."""
        if self._free is None:
            scheduler = self._scheduler
            loading = self._release.waiting_with_blocks()
            owed = sum(map(scheduler._request_remaining_blocks, (*self._prefilling, *loading)))
            if scheduler.num_lookahead_tokens:
                owed += sum(map(self._release.blocks_for_drafts, self._prefilling))
            watermark = scheduler.kv_cache_manager.watermark_blocks if scheduler.running else 0
            self._free = self._pool.get_num_free_blocks() - watermark - owed
        return self._free

    def _outgrows(self, blocks: float, steps: float) -> bool:
        decodes = self._decodes
        if int(self._blocks(steps * decodes.tokens)) <= blocks or not decodes.tokens:
            return False
        most = steps * decodes.tokens / decodes.requests
        return int(self._blocks(sum(min(most, n) for n in self._tokens_to_come()))) > blocks

    def _tokens_to_come(self) -> Iterable[int]:
        decoding = (r for r in self._scheduler.running if not r.is_prefill_chunk)
        return (r.num_prompt_tokens + r.max_tokens - r.num_computed_tokens for r in decoding)

    def _blocks(self, tokens: float) -> float:
        return tokens * self._release.blocks_per_token


def own_blocks(scheduler: Scheduler, request: Request) -> int:
    """Those that preempting it would free. What it shares with others comes before them."""
    groups = scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
    return sum(
        [len(g) - bisect_left(g, True, key=lambda block: block.ref_cnt == 1) for g in groups]
    )
