"""Weighted fair queueing among tenants. All amounts are seconds of work over a tenant's weight.

    tag = what the tenant has been served + what its next prompt would add

The lowest tag goes first, so a tenant's short prompt passes its neighbour's document.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..vllm_view.release import Request
from ..vllm_view.state import Rank

# Seconds of work that a quiet tenant can be owed, which lets its bursts through. A tenant that only
# decodes can owe as much.
_MOST_OWED_S = 1.0


@dataclass(slots=True)
class Level:
    """Tenants share only with requests of the same rank: flex work, or one priority."""

    rank: Rank
    accounts: dict[str, "Account"] = field(default_factory=dict)
    # What a tenant that always had work would have had. One that was idle starts here.
    clock: float = 0.0


@dataclass(slots=True, eq=False)
class Account:
    tenant: str
    level: Level
    # Its tag, and a number that breaks ties. The keys of all its requests share this list.
    tag: list[float]
    served: float = 0.0
    next_prompt_s: float = 0.0
    # The longest prompt in its present backlog. It may wait that long to go first, and is owed it.
    longest_s: float = 0.0
    # When its next prompt is overdue. Its tag is then `overdue_at` until that prompt ends. Prompts
    # that share its prefix may follow with the same tag, until `served` reaches `overdue_until`.
    deadline: float = math.inf
    overdue_at: float | None = None
    overdue_until: float = 0.0
    requests: int = 0
    prompts: set[Request] = field(default_factory=set)

    @property
    def rank(self) -> Rank:
        return *self.level.rank, self.tag

    @property
    def stays_first(self) -> bool:
        return self.overdue_at is not None and self.served < self.overdue_until

    def add_prompt(self, request: Request, work_s: float, weight: float) -> None:
        if not self.prompts:
            self.served = max(self.served, self.level.clock - _MOST_OWED_S / weight)
            self.next_prompt_s, self.longest_s = work_s, 0.0
        self.next_prompt_s = min(self.next_prompt_s, work_s)
        self.prompts.add(request)

    def charge_prompts(self, work_s: float, weight: float) -> None:
        level = self.level
        self.longest_s = max(self.longest_s, self.next_prompt_s)
        owed = (self.longest_s + _MOST_OWED_S) / weight
        self.served = max(self.served, level.clock - owed)
        self._tick(work_s / weight)
        level.clock = max(level.clock, self.served)
        self.served += work_s / weight

    def charge_decodes(self, work_s: float, weight: float) -> None:
        self._tick(work_s / weight)
        most = max(self.served, self.level.clock + _MOST_OWED_S / weight)
        # Decodes are never paused, so a backlog pays for them in full.
        is_contending = self.prompts and len(self.level.accounts) > 1
        self.served = min(self.served + work_s / weight, math.inf if is_contending else most)

    def _tick(self, amount: float) -> None:
        """New tenants start at the clock, so if it stood still they could starve the others."""
        self.level.clock += amount / (len(self.level.accounts) + 1)


class Accounts:
    """An account lasts as long as it has a request."""

    def __init__(self) -> None:
        self._levels: dict[Rank, Level] = {}
        self._by_id: dict[str, tuple[Request, Account]] = {}
        self._numbers = itertools.count()
        self._deadlines: list[tuple[float, int, Account]] = []  # A heap.

    def __iter__(self) -> Iterator[Account]:
        return (account for level in self._levels.values() for account in level.accounts.values())

    def enter(self, request: Request, rank: Rank, tenant: str) -> Account:
        self.remove(request.request_id)  # A client may send an id again.
        level = self._levels.setdefault(rank, Level(rank))
        if (account := level.accounts.get(tenant)) is None:
            tag = [level.clock, next(self._numbers)]
            account = level.accounts[tenant] = Account(tenant, level, tag, level.clock)
        account.requests += 1
        self._by_id[request.request_id] = request, account
        return account

    def set_deadline(self, account: Account, deadline: float) -> None:
        account.deadline, account.overdue_at = deadline, None
        heapq.heappush(self._deadlines, (deadline, next(self._numbers), account))

    def newly_overdue(self, now: float) -> Iterator[Account]:
        while self._deadlines and self._deadlines[0][0] < now:
            deadline, _, account = heapq.heappop(self._deadlines)
            if account.prompts and account.deadline == deadline:
                account.overdue_at, account.overdue_until = account.served, account.tag[0]
                yield account

    def remove_if_finished(self, request_id: str) -> None:
        if (entry := self._by_id.get(request_id)) and entry[0].is_finished():
            self.remove(request_id)

    def remove(self, request_id: str) -> None:
        if entry := self._by_id.pop(request_id, None):
            request, account = entry
            account.prompts.discard(request)
            account.requests -= 1
            if not account.requests:
                del account.level.accounts[account.tenant]
            if not account.level.accounts:
                del self._levels[account.level.rank]
            if not self._levels:
                self._deadlines.clear()
