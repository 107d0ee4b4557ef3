"""Who goes next: the prompt that is due first. All times are in seconds.

    start    = arrival + 1.5 * (work queued in prompts up to about twice its size)
    deadline = start + 1 + 10 * work, and at most arrival + 1 + 2.5 * (largest recent backlog)
    due      = min(start + 30 * work left, deadline)

A prompt's work is the time that its uncached tokens take in full steps. A short prompt is due
soon and passes long ones. But `due` stands still as the clock runs, so nobody is passed for ever.
The factors were chosen on the development seeds of `make regret`.
"""

from collections import deque

from ..vllm_view.state import Wait
from .step_time import Price

# Multiples of a prompt's work. Higher values favour short prompts, and raise the worst TTFT.
_AGEING, _PATIENCE = 30, 10
# So that in light traffic even a short prompt is not overdue after a few steps.
_PATIENCE_S = 1.0
# A new prompt's times move later by this multiple of the work queued in prompts of its size or
# less. Otherwise a burst of long prompts would fall due all at once, and block the short ones.
_BEHIND = 1.5
# A multiple of the largest backlog, which is about stock's worst TTFT. The bound allows 3.
_MOST_BACKLOGS = 2.5
# The largest backlog is forgotten over about this many arrivals.
_PEAK_ARRIVALS = 512
# On a full server, about this share of the requests wait for their prompt. The rest decode.
_WAITING_SHARE = 0.7


class Peak:
    """An estimate of the largest backlog that stock would recently have had.

    Our own backlog overstates it, as long prompts pile up while they are passed. Stock's would be
    among the latest arrivals, so the estimate is capped by their work.
    """

    def __init__(self) -> None:
        self.seconds = self._latest_s = 0.0
        # The work of the latest arrivals, as many as the server has recently had at once.
        self._latest: deque[float] = deque()
        self._most_requests = 0.0

    def note_arrival(self, work_s: float, backlog_s: float, requests: int) -> None:
        keep = 1 - 1 / _PEAK_ARRIVALS
        self._most_requests = max(keep * self._most_requests, requests, 1)
        self._latest.append(work_s)
        self._latest_s += work_s
        while len(self._latest) > self._most_requests:
            self._latest_s -= self._latest.popleft()
        stocks_backlog_s = min(backlog_s + work_s, _WAITING_SHARE * self._latest_s)
        self.seconds = max(keep * self.seconds, work_s, stocks_backlog_s)

    def scale(self, factor: float) -> None:
        self.seconds, self._latest_s = factor * self.seconds, factor * self._latest_s
        self._latest = deque([factor * work_s for work_s in self._latest])


def set_times(wait: Wait, price: Price) -> None:
    work_s = price.of(*wait.came_with)
    wait.start = wait.since + _BEHIND * wait.behind * work_s
    patience = min(_BEHIND * wait.behind + _PATIENCE, _MOST_BACKLOGS * wait.peak)
    wait.deadline = wait.since + _PATIENCE_S + patience * work_s


def due(wait: Wait, work_left_s: float) -> float:
    return min(wait.start + _AGEING * work_left_s, wait.deadline)


def half_way(wait: Wait) -> float:
    """Steps are paced to end a prompt by then, so that few reach their deadline."""
    return (wait.since + wait.deadline) / 2
