"""Least work first, with two promotions that bound a long prompt's wait.

Waits are counted in the work that the server does meanwhile, so they need no clock and
mean the same on any machine.
"""

import heapq
import itertools
import weakref
from collections.abc import Iterator

from .ticket import Request, Ticket

# First-come order makes its unluckiest prompt wait for the largest backlog. One that would
# finish later than this multiple of it is overdue, and only small prompts may still pass it.
OVERDUE_AT_BACKLOGS = 1.28
SMALL_WORK = 2500
# After this multiple of its own work, a prompt goes before every later deadline.
DEADLINE_AT_OWN_WORK = 50
# The largest backlog is forgotten at this share of the work done.
_FORGETTING = 0.02

_Alarm = tuple[float, int, "weakref.ref[Request]"]


class Ageing:
    def __init__(self) -> None:
        self._served = 0.0
        self._largest_backlog = 0.0
        self._overdue_alarms: list[_Alarm] = []
        self._deadline_alarms: list[_Alarm] = []
        self._tiebreak = itertools.count()

    def note_served(self, work: float) -> None:
        self._served += work
        self._largest_backlog -= _FORGETTING * work

    def note_backlog(self, work: float) -> None:
        self._largest_backlog = max(self._largest_backlog, work)

    def watch(self, request: Request, ticket: Ticket) -> None:
        """Sets the alarms that `due` reports, for a request that has just joined the queue."""
        if ticket.arrived_at is None:
            ticket.arrived_at = self._served
        ticket.deadline = ticket.arrived_at + DEADLINE_AT_OWN_WORK * ticket.work
        alarm = (next(self._tiebreak), weakref.ref(request))
        heapq.heappush(self._deadline_alarms, (ticket.deadline, *alarm))
        if ticket.work > SMALL_WORK:
            heapq.heappush(self._overdue_alarms, (ticket.arrived_at - ticket.work, *alarm))

    def due(self) -> Iterator[Request]:
        """The requests whose urgency may have changed since they were last ranked."""
        watches = (
            (self._overdue_alarms, self._overdue_line),
            (self._deadline_alarms, self._served),
        )
        for alarms, line in watches:
            while alarms and alarms[0][0] < line:
                if (request := heapq.heappop(alarms)[2]()) is not None:
                    yield request

    def urgency(self, ticket: Ticket, work: float) -> tuple[float, float]:
        """Lower goes first."""
        if ticket.arrived_at is None or ticket.deadline is None:
            return (work, self._served)
        if ticket.deadline < self._served:
            return (0, ticket.deadline)
        # Not before it has waited at all: the backlog may not count it yet.
        if ticket.arrived_at - work < self._overdue_line and ticket.arrived_at < self._served:
            ticket.overdue = True
        return (min(work, SMALL_WORK) if ticket.overdue else work, ticket.arrived_at)

    @property
    def _overdue_line(self) -> float:
        return self._served - OVERDUE_AT_BACKLOGS * self._largest_backlog
