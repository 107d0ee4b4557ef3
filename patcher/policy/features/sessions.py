"""Holds cold prompts back while `session_room` has no room for them, up to --max-cold-wait-s."""

import math
from typing import Any

from ..adaptive.feature import Feature
from ..adaptive.planner import HELD, MAIN, Adaptive
from ..step.admission import MOST_LOOKED_AT
from ..step.queue import Position
from ..step.stats import StepRecord
from ..targets import is_flex, ttft_target_s
from ..vllm_view.host_tier import HostTier
from ..vllm_view.release import Request
from ..vllm_view.state import state_of
from .session_room import SessionRoom

# Prompts whose waits end together cannot all start in one step, so the first of them are let go
# early, by this share of the wait at most.
_EARLIEST = 0.25
# Prompts let go in one step, so that no step is slow.
_MOST_LET_GO = 4 * MOST_LOOKED_AT


class Sessions(Feature):
    def __init__(self, planner: Adaptive) -> None:
        self._planner, release = planner, planner.release
        blocks_per_token = release.blocks_per_token or 1 / planner.scheduler.block_size
        tier = HostTier.of(planner.scheduler)
        self.room = SessionRoom(
            int(release.pool.num_gpu_blocks / blocks_per_token),
            tier.capacity_tokens if tier else 0,
            release.hash_size,
            int(release.state_blocks(2) / blocks_per_token),
        )

    @staticmethod
    def is_wanted(planner: Adaptive) -> bool:
        return bool(planner.config.max_cold_wait_s)

    def refusal(self, request: Request) -> float | None:
        """A prompt that would be held past its target is late too."""
        planner = self._planner
        if self._may_be_held(request) and self._cannot_wait(request):
            self._note_finished(planner.scheduler.finished_req_ids)
            if not self.room.has_room_for(request, self._is_busy, planner.now):
                return max(1.0, self.room.keep_s)
        return None

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        if is_new and self._may_be_held(request):
            # A turn can arrive before any step has reported the end of the one before it.
            self._note_finished(self._planner.scheduler.finished_req_ids)
            if self.room.note_arrival(request, now) and not self._cannot_wait(request):
                state_of(request).is_held = True  # The next step sees whether there is room.
            else:
                self.room.admit(request)

    def move_deadline(self, request: Request) -> None:
        """The time that it was held counts towards the time for which it may be passed."""
        if (wait_s := self._planner.config.max_cold_wait_s) and not is_flex(request):
            state = state_of(request)
            state.wait.deadline = min(state.wait.deadline, state.arrived + wait_s)

    def position(self, request: Request, position: Position) -> Position:
        """Held prompts rank below all others, in order of arrival."""
        if (state := state_of(request)).is_held:
            return Position(((True, math.inf), state.attempt.place), HELD)
        return position

    def before_step(self) -> None:
        planner = self._planner
        held = planner.queue.lanes[HELD]
        for _ in range(min(_MOST_LET_GO, len(held))):
            if not (request := held[0][1] if self._wait_is_over() else self._first_that_fits()):
                break
            self.room.admit(request)
            state_of(request).is_held = False
            planner.start_waiting(request, planner.now)
            planner.queue.put(request)

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        self._note_finished(output.finished_req_ids)

    def _note_finished(self, request_ids: set[str]) -> None:
        self.room.note_finished(request_ids, self._planner.last_output_s)

    @property
    def _is_busy(self) -> bool:
        return bool(self._planner.queue.lanes[MAIN])

    def _may_be_held(self, request: Request) -> bool:
        """Not one that another server has computed: that server would keep its blocks meanwhile."""
        return bool(
            self._planner.config.max_cold_wait_s
            and request.status.name == "WAITING"
            and request.num_tokens == request.num_prompt_tokens
            and not request.num_computed_tokens
            and not is_flex(request)
            and not self._planner.release.is_remote(request)
        )

    def _cannot_wait(self, request: Request) -> bool:
        """Under shedding, such a prompt is served at once or refused."""
        config = self._planner.config
        return config.shed_late and ttft_target_s(request, config) <= config.max_cold_wait_s

    def _first_that_fits(self) -> Request | None:
        """A small prompt passes a large one, since room that is kept empty serves nobody."""
        if (spare := self.room.spare_room(self._is_busy, self._planner.now)) > 0:
            for _, request in self._planner.queue.lanes[HELD][:MOST_LOOKED_AT]:
                if self.room.room_needed(request) <= spare:
                    return request
        return None

    def _wait_is_over(self) -> bool:
        """Whether the first must go now, for it and those behind it to start in time."""
        planner = self._planner
        held, wait_s = planner.queue.lanes[HELD], planner.config.max_cold_wait_s
        # A step's length early, as the next look may be that much later.
        start_s = planner.now + planner.full_step_s
        is_near = planner.now - state_of(held[0][1]).arrived >= (1 - _EARLIEST) * wait_s
        for _, request in held[: _MOST_LET_GO if is_near else 1]:
            if start_s - state_of(request).arrived >= wait_s:
                return True
            start_s += planner.work_left(request)
        return False
