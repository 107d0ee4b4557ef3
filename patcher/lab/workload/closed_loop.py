"""When each request of a trace may be sent, for the simulator and `replay` alike."""

import heapq
from collections import defaultdict, deque

from patcher.lab.workload.trace import Request, Trace


class Sender:
    """It has no clock: the caller takes what is due, and says when each request has ended.

    A request is due at its arrival time, or a think time after those that it waits for. Under
    a concurrency, a session starts when another ends, and a request without one is its own.
    """

    def __init__(self, trace: Trace) -> None:
        self._requests = trace.requests
        self._limit_s = trace.time_limit_s
        self._position = {request.id: at for at, request in enumerate(trace.requests)}
        self._followers: defaultdict[str, list[int]] = defaultdict(list)
        self._awaited: dict[int, int] = {}  # How many requests each turn still waits for.
        sessions: defaultdict[str | int, list[int]] = defaultdict(list)
        for at, request in enumerate(trace.requests):
            sessions[self._session(at)].append(at)
            # A slice of a trace may have lost the turn before.
            for earlier in request.after:
                if self._position.get(earlier, at) < at:
                    self._followers[earlier].append(at)
                    self._awaited[at] = self._awaited.get(at, 0) + 1
        self._turns_left = {session: len(turns) for session, turns in sessions.items()}
        self._unstarted = deque(sessions.values())
        self._due: list[tuple[float, int]] = []
        self.in_flight = 0
        for _ in range(min(trace.concurrency or len(sessions), len(sessions))):
            self._start_session(0.0 if trace.concurrency else None)

    @property
    def next_s(self) -> float | None:
        """When the next request is due. None if none is until another has ended."""
        return self._due[0][0] if self._due else None

    @property
    def done(self) -> bool:
        return not self._due and not self.in_flight

    def take(self, until_s: float) -> list[Request]:
        """The requests due by then, in order, each with `arrival_s` set to when it is due."""
        taken = []
        while self._due and self._due[0][0] <= until_s:
            due_s, at = heapq.heappop(self._due)
            taken.append(self._requests[at]._replace(arrival_s=due_s))
        self.in_flight += len(taken)
        return taken

    def ended(self, request_id: str, now_s: float) -> None:
        """Call once for each request taken, in order of time, even if it failed or was refused."""
        self.in_flight -= 1
        for at in self._followers.pop(request_id, ()):
            self._awaited[at] -= 1
            if not self._awaited[at]:
                self._schedule(at, now_s + self._requests[at].think_s)
        session = self._session(self._position[request_id])
        self._turns_left[session] -= 1
        if not self._turns_left[session] and self._unstarted:
            self._start_session(now_s)

    def _session(self, at: int) -> str | int:
        return self._requests[at].session or at

    def _start_session(self, start_s: float | None) -> None:
        """Turns that wait for nothing keep their recorded distance from the first."""
        turns = self._unstarted.popleft()
        first_s = self._requests[turns[0]].arrival_s
        for at in turns:
            if at not in self._awaited:
                arrival_s = self._requests[at].arrival_s
                self._schedule(at, arrival_s if start_s is None else arrival_s - first_s + start_s)

    def _schedule(self, at: int, due_s: float) -> None:
        if self._limit_s is None or due_s < self._limit_s:
            heapq.heappush(self._due, (due_s, at))
