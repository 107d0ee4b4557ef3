"""A TTFT target moves a prompt in the order, and makes steps hurry, while it can still be met."""

from ..adaptive.feature import Feature
from ..adaptive.planner import Adaptive
from ..adaptive.step_time import SAME
from ..targets import asked, ttft_target_s
from ..vllm_view.release import Request
from ..vllm_view.state import state_of


class TtftTargets(Feature):
    def __init__(self, planner: Adaptive) -> None:
        self._planner = planner

    def move_deadline(self, request: Request) -> None:
        """By as much as its own target differs from the server's, or from its usual deadline."""
        if asked(request).ttft_ms:
            config, wait = self._planner.config, state_of(request).wait
            own_s = ttft_target_s(request, config)
            shift_s = own_s - (config.target_ttft_ms / 1000 or wait.deadline - wait.since)
            if own_s > self._planner.price.of(*wait.came_with):
                wait.start, wait.deadline = wait.start + shift_s, wait.deadline + shift_s

    def time_left_s(self, request: Request, work_s: float, usual_s: float) -> float:
        planner = self._planner
        left_s = state_of(request).arrived + ttft_target_s(request, planner.config) - planner.now
        return left_s / SAME if work_s < left_s < usual_s else usual_s
