"""Who goes next. One number orders the prompts, and waiting ages them with no further rule."""

from ..vllm_view.state import Wait
from .step_time import Price

# A prompt lets those pass that arrive within this many times the work that it has left.
_AGEING = 30
# But none that arrives after its deadline, which is this long and this many times its work away.
_PATIENCE_S, _PATIENCE = 1.0, 10
# Both count from later by this many times the work in hand in prompts about as long, or shorter.
# It would wait for those under any order, so that wait gives it no claim on shorter ones.
_BEHIND = 1.5
# No deadline is further off than this many times the largest recent backlog, about the worst that
# first-come order would have made anyone wait. That peak is of about this many arrivals.
_MOST_BACKLOGS, PEAK_OF_PROMPTS = 2.5, 512


def set_times(wait: Wait, price: Price) -> None:
    work_s = price.of(*wait.came_with)
    wait.start = wait.since + _BEHIND * wait.behind * work_s
    patience = min(_BEHIND * wait.behind + _PATIENCE, _MOST_BACKLOGS * wait.peak)
    wait.deadline = wait.since + _PATIENCE_S + patience * work_s


def half_way(wait: Wait) -> float:
    """Steps are paced to end a prompt by then, so that few reach their deadline."""
    return (wait.since + wait.deadline) / 2


def turn(wait: Wait, work_left_s: float) -> float:
    """A time. The earliest goes first."""
    return min(wait.start + _AGEING * work_left_s, wait.deadline)
