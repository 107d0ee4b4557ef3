"""Who goes next under `adaptive`: held, flex or other; and then by age, target and work."""

import math
from collections.abc import Collection

from ..bound import Bound
from ..vllm_view.chunk import Chunk
from ..vllm_view.release import Release, Request, Scheduler
from ..config import Config
from ..vllm_view.host_tier import HostTier
from ..adaptive.order import Ageing, held_back, is_overdue, least_work
from ..step.queue import Lane, Position, WaitingQueue
from .sessions import Sessions
from ..vllm_view.state import Age, Key, attempt_of, state_of
from ..adaptive.step_time import StepTimeModel, work_of
from .targets import is_flex, rank, ttft_target_s

HELD, FLEX, MAIN = range(3)
# However deep the queue, a step looks at only so many of a lane's first requests.
MOST_LOOKED_AT = 16
# Held prompts that fall due together are let go up to this share of their wait early.
_EARLIEST = 0.25


class Lineup:
    def __init__(
        self, scheduler: Scheduler, release: Release, model: StepTimeModel, bound: Bound
    ) -> None:
        self._scheduler = scheduler
        self._release = release
        self._model = model
        self._bound = bound
        self._ageing = Ageing(bound)
        # Keys compare only if one depth made them all, so this lags the model's in a deep queue.
        self._depth_in_keys = model.doubling_depth
        self._sessions: Sessions | None = None
        # The unfinished requests that the bound is about: neither flex work, nor held back.
        self._promised: set[str] = set()

    def work_left(self, request: Request) -> float:
        return self._model.work(*_stretch_left(request))

    def position(self, request: Request, config: Config) -> Position:
        state = state_of(request)
        if state.is_held:
            return Position(held_back(request), HELD)
        start, tokens = _stretch_left(request)
        key = self._key(request, start, tokens, config)
        if not state.asked.flex:
            return Position(key, MAIN, self._model.work(start, tokens))
        # Once its KV is being loaded it must be admitted, or it would hold those blocks for ever.
        return Position(key, MAIN if request.num_computed_tokens else FLEX)

    def key(self, request: Request, config: Config) -> Key:
        return self._key(request, *_stretch_left(request), config)

    def key_of_running(self, chunk: Chunk, config: Config) -> Key:
        key = self._key(chunk.request, chunk.start, chunk.left, config)
        hit = chunk.attempt.hit
        return min(key, hit.awaited_by) if chunk.start < hit.awaited_until else key

    def add(self, request: Request, is_new: bool, config: Config, now: float) -> None:
        if is_flex(request):
            return
        if not is_new:
            if request.num_tokens > request.num_prompt_tokens:
                self._ageing.watch(request, now, Age.OVERDUE)  # stock too resumes an answer first
            return
        is_fresh = (
            request.status.name == "WAITING" and request.num_tokens == request.num_prompt_tokens
        )
        if config.max_cold_wait_s and is_fresh and not request.num_computed_tokens:
            self._sessions = self._sessions or self._new_sessions()
            # Whether there is room is seen at the next step.
            state_of(request).is_held = self._sessions.holds_back(request, now)
        if not state_of(request).is_held:
            self._start_waiting(request, now, Age.FRESH, config)

    def note_finished(self, request_ids: Collection[str], now: float) -> None:
        self._promised.difference_update(request_ids)
        if self._sessions:
            self._sessions.note_finished(request_ids, now)

    def release_held(self, queue: WaitingQueue, config: Config, now: float) -> None:
        for _ in range(4 * MOST_LOOKED_AT):
            held = queue.lanes[HELD]
            is_due = bool(held) and self._is_due(held, config, now)
            if not (request := held[0][1] if is_due else self._first_that_fits(queue, now)):
                break
            assert self._sessions
            self._sessions.admit(request)
            state = state_of(request)
            state.is_held = False
            # Starting afresh, it could be passed for so long that the stated wait ran out.
            longest_s = now - state.arrived + self._bound.patience_s(Age.OVERDUE, math.inf)
            is_urgent = config.max_cold_wait_s and (is_due or longest_s > config.max_cold_wait_s)
            self._start_waiting(request, now, Age.OVERDUE if is_urgent else Age.FRESH, config)
            queue.put(request)

    def age(
        self,
        queue: WaitingQueue,
        running: list[Chunk],
        was_blocked: bool,
        config: Config,
        now: float,
    ) -> None:
        self._bound.advance(now, self._model.seconds_per_work)
        self._follow_the_model(queue)
        self._ageing.advance(now, stopped=was_blocked)
        for request in self._ageing.promote(config.max_cold_wait_s or math.inf):
            queue.reorder(request)
        chunks = [chunk for chunk in running if not is_flex(chunk.request)]
        backlog = queue.work + sum([self._model.work(c.start, c.left) for c in chunks])
        if self._bound.is_piling_up(backlog):
            first = [c.request for c in chunks] + [r for _, r in queue.lanes[MAIN][:1]]
            for request in () if any(map(is_overdue, first)) else self._ageing.promote_oldest():
                queue.reorder(request)

    def mark_late(
        self, queue: WaitingQueue, running: list[Chunk], config: Config, now: float
    ) -> None:
        """Those that can no longer meet their TTFT target, even at full pace, step aside."""

        def turns_late(request: Request, work: float) -> bool:
            state = state_of(request)
            waited_s = now - state.arrived + work * self._model.seconds_per_work
            if state.wait.is_late or waited_s <= ttft_target_s(request, config):
                return False
            state.wait.is_late = True
            return True

        for chunk in running:
            turns_late(chunk.request, self._model.work(chunk.start, chunk.left))
        for _, request in queue.lanes[MAIN][:MOST_LOOKED_AT]:
            if turns_late(request, self.work_left(request)):
                queue.reorder(request)

    def must_hurry(self, chunk: Chunk, unfinished: list[Chunk], queue: WaitingQueue) -> bool:
        """Whether only stock's pace can still end the overdue prompts inside the bound."""
        if not is_overdue(chunk.request):
            return False
        waited_s = self._ageing.excess_wait_s(chunk.request)
        work = sum(self._model.work(c.start, c.left) for c in unfinished if is_overdue(c.request))
        for count, (_, request) in enumerate(queue.lanes[MAIN]):
            if not is_overdue(request):
                break
            if count == MOST_LOOKED_AT:
                return waited_s > self._bound.patience_s(Age.OVERDUE, math.inf)
            work += self.work_left(request)
        return waited_s + work * self._model.seconds_per_work > self._bound.worst_wait_s

    def _key(self, request: Request, start: int, tokens: int, config: Config) -> Key:
        work = work_of(start, tokens, self._depth_in_keys)
        return least_work(request, rank(request, config), ttft_target_s(request, config), work)

    def _follow_the_model(self, queue: WaitingQueue) -> None:
        if self._depth_in_keys != self._model.doubling_depth and len(queue) <= 4 * MOST_LOOKED_AT:
            self._depth_in_keys = self._model.doubling_depth
            for _, request in list(queue.lanes[MAIN]):
                queue.put(request)

    def _first_that_fits(self, queue: WaitingQueue, now: float) -> Request | None:
        """Room that was kept empty for a large prompt would serve nobody. Its wait still ends."""
        assert self._sessions
        if (spare := self._sessions.spare_room(bool(queue.lanes[MAIN]), now)) > 0:
            for _, request in queue.lanes[HELD][:MOST_LOOKED_AT]:
                if self._sessions.room_needed(request) <= spare:
                    return request
        return None

    def _is_due(self, held: Lane, config: Config, now: float) -> bool:
        """Whether the first must go now, for those that are due with it to start in time."""
        # A step's length early, as the next look may be that much later.
        start_s = now + config.target_itl_ms / 1000
        if now - state_of(held[0][1]).arrived < (1 - _EARLIEST) * config.max_cold_wait_s:
            return start_s - state_of(held[0][1]).arrived >= config.max_cold_wait_s
        for _, request in held[: 4 * MOST_LOOKED_AT]:
            if start_s - state_of(request).arrived >= config.max_cold_wait_s:
                return True
            start_s += self.work_left(request) * self._model.seconds_per_work
        return False

    def _start_waiting(self, request: Request, now: float, age: Age, config: Config) -> None:
        self._bound.advance(now, self._model.seconds_per_work)
        cached = max(attempt_of(request).hit.cached, self._bound.stock.shared_tokens(request))
        tokens = max(1, request.num_tokens - cached)
        work = self._model.work(cached, tokens)
        self._promised.add(request.request_id)
        self._bound.note_arrival(tokens, work, len(self._promised))
        self._ageing.watch(request, now, age)
        if config.max_cold_wait_s:
            self._ageing.limit_wait(request)

    def _new_sessions(self) -> Sessions:
        pool, release = self._scheduler.kv_cache_manager.block_pool, self._release
        per_token = release.blocks_per_token or 1 / self._scheduler.block_size
        tier = HostTier.of(self._scheduler)
        return Sessions(
            int(pool.num_gpu_blocks / per_token),
            tier.capacity_tokens if tier else 0,
            release.hash_size,
            int(release.state_blocks(2) / per_token),
        )


def _stretch_left(request: Request) -> tuple[int, int]:
    start = request.num_computed_tokens or attempt_of(request).hit.cached
    return start, max(1, request.num_tokens - start)
