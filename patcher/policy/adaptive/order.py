"""Who goes next. One number orders the prompts, and waiting ages them with no further rule."""

from collections import deque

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
_MOST_BACKLOGS, _PEAK_OF_PROMPTS = 2.5, 512
# Of a full server's requests, about this share waits for its prompt and the rest decode.
_WAITING = 0.7


class Peak:
    """The largest recent backlog, less what has piled up only because long prompts were passed.

    In first-come order a backlog is among the latest arrivals, as many as the server has held.
    """

    def __init__(self) -> None:
        self.seconds = self._latest_s = 0.0
        self._latest: deque[float] = deque()
        self._most_requests = 0.0

    def note_arrival(self, work_s: float, backlog_s: float, requests: int) -> None:
        keep = 1 - 1 / _PEAK_OF_PROMPTS
        self._most_requests = max(keep * self._most_requests, requests, 1)
        self._latest.append(work_s)
        self._latest_s += work_s
        while len(self._latest) > self._most_requests:
            self._latest_s -= self._latest.popleft()
        self.seconds = max(
            keep * self.seconds, work_s, min(backlog_s + work_s, _WAITING * self._latest_s)
        )

    def scale(self, factor: float) -> None:
        self.seconds, self._latest_s = factor * self.seconds, factor * self._latest_s
        self._latest = deque(factor * work_s for work_s in self._latest)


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
