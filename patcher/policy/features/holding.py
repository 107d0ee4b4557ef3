"""Keeps the prompts that `sessions` holds back in a lane of their own, and lets them go in time."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from ..adaptive.planner import HELD, MAIN, Adaptive
from ..step.admission import MOST_LOOKED_AT
from ..step.queue import Position
from ..step.stats import StepRecord
from ..targets import is_flex, ttft_target_s
from ..vllm_view.host_tier import HostTier
from ..vllm_view.release import Request
from ..vllm_view.state import state_of
from .session_room import Sessions

# Held prompts that fall due together are let go up to this share of their wait early.
_EARLIEST = 0.25


class WithSessions(Adaptive):
    _last_output = 0.0
    _has_sessions = False

    @cached_property
    def _sessions(self) -> Sessions:
        self._has_sessions, release = True, self._release
        per_token = release.blocks_per_token or 1 / self._scheduler.block_size
        tier = HostTier.of(self._scheduler)
        return Sessions(
            int(release.pool.num_gpu_blocks / per_token),
            tier.capacity_tokens if tier else 0,
            release.hash_size,
            int(release.state_blocks(2) / per_token),
        )

    def refusal(self, request: Request) -> float | None:
        """A prompt that would be held past its target is late too."""
        if self._may_be_held(request) and self._is_in_a_hurry(request):
            self._sessions.note_finished(self._scheduler.finished_req_ids, self._last_output)
            if not self._sessions.has_room_for(request, bool(self.queue.lanes[MAIN]), self.now):
                return max(1.0, self._sessions.hold_s)
        return super().refusal(request)

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        if is_new and self._may_be_held(request):
            # A turn can arrive before any step has reported the end of the one before it.
            self._sessions.note_finished(self._scheduler.finished_req_ids, self._last_output)
            if self._sessions.note_arrival(request, now) and not self._is_in_a_hurry(request):
                state_of(request).is_held = True  # whether there is room is seen at the next step
            else:
                self._sessions.admit(request)
        super().on_queued(request, is_new, now)

    def position(self, request: Request) -> Position:
        if (state := state_of(request)).is_held:
            return Position(((True, math.inf), state.attempt.place), HELD)
        return super().position(request)

    def before_step(self) -> tuple[Collection[Request], list[Request]]:
        held = self.queue.lanes[HELD]
        for _ in range(4 * MOST_LOOKED_AT if held else 0):
            if not (
                request := held and (held[0][1] if self._is_due() else self._first_that_fits())
            ):
                break
            self._sessions.admit(request)
            state_of(request).is_held = False
            self._start_waiting(request, self.now)
            self.queue.put(request)
        return super().before_step()

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        if self._has_sessions and output.finished_req_ids:
            self._sessions.note_finished(output.finished_req_ids, self._last_output)
        super().on_scheduled(output, step)

    def on_output(self, output: object) -> None:
        self._last_output = self.now
        super().on_output(output)

    def gauges(self, running: Sequence[Request]) -> dict[str, float]:
        return super().gauges(running) | {"held_requests": len(self.queue.lanes[HELD])}

    def _set_times(self, request: Request) -> None:
        """Nobody is passed for longer than the stated wait."""
        super()._set_times(request)
        if (wait_s := self.config.max_cold_wait_s) and not is_flex(request):
            state = state_of(request)
            state.wait.deadline = min(state.wait.deadline, state.arrived + wait_s)

    def _may_be_held(self, request: Request) -> bool:
        is_new = (
            request.status.name == "WAITING" and request.num_tokens == request.num_prompt_tokens
        )
        is_fresh = is_new and not request.num_computed_tokens
        return bool(self.config.max_cold_wait_s and is_fresh and not is_flex(request))

    def _is_in_a_hurry(self, request: Request) -> bool:
        """Under shedding, it is served at once or refused."""
        config = self.config
        return config.shed_late and ttft_target_s(request, config) <= config.max_cold_wait_s

    def _first_that_fits(self) -> Request | None:
        """Room that was kept empty for a large prompt would serve nobody. Its wait still ends."""
        if (spare := self._sessions.spare_room(bool(self.queue.lanes[MAIN]), self.now)) > 0:
            for _, request in self.queue.lanes[HELD][:MOST_LOOKED_AT]:
                if self._sessions.room_needed(request) <= spare:
                    return request
        return None

    def _is_due(self) -> bool:
        """Whether the first must go now, for those that are due with it to start in time."""
        held, wait_s = self.queue.lanes[HELD], self.config.max_cold_wait_s
        # A step's length early, as the next look may be that much later.
        start_s = self.now + self._full_step_s
        is_near = self.now - state_of(held[0][1]).arrived >= (1 - _EARLIEST) * wait_s
        for _, request in held[: 4 * MOST_LOOKED_AT if is_near else 1]:
            if start_s - state_of(request).arrived >= wait_s:
                return True
            start_s += self._work_left(request)
        return False
