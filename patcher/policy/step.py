"""One step's budget and the prompts that claim it."""

import itertools
from collections.abc import Iterable

from .claims import Claim
from .decodes import Decodes
from .reasons import Reason
from .ticket import Request

_turns = itertools.count(1)


class Step:
    def __init__(
        self, number: int, budget: int, holders: list[Claim], decodes: Decodes, frozen: bool
    ) -> None:
        """`frozen` means that the running prefills keep their slots but take no tokens."""
        self.number = number
        self.budget = self.budget_offered = budget
        self.holders = holders
        self.decodes = decodes
        # In a second plan for the same step: the (start, tokens) that vLLM already took.
        self.chunks_before: list[tuple[int, int]] = []
        # Claims that may be given tokens, in the order that vLLM will meet them.
        self.claims: list[Claim] = [] if frozen else list(holders)
        # Claims that will still be part-way through their prompt after this step.
        self.unfinished = list(holders)
        self.finished: list[Claim] = []
        # Set when nobody else may be admitted.
        self.closed: Reason | None = None
        self.passed_over: dict[Request, Reason] = {}
        # What stopped the short and the long requests that the plan did not reach.
        self.short_reason = self.long_reason = Reason.BUDGET
        # What ran out, for the claims that got nothing.
        self.shortage = Reason.BUDGET

    def reason_for(self, long: bool) -> Reason:
        return self.closed or (self.long_reason if long else self.short_reason)

    def add(self, claim: Claim) -> None:
        claim.ticket.turn = claim.ticket.turn or next(_turns)
        self.claims.append(claim)
        self.unfinished.append(claim)

    def resize(self, claim: Claim, tokens: int) -> None:
        """Sets the claim's chunk. A claim that reaches the end of its prompt is final."""
        self.budget -= tokens - claim.tokens
        if claim.tokens < claim.left <= tokens:
            self.unfinished.remove(claim)
            self.finished.append(claim)
        claim.tokens = tokens

    def is_resting(self, claim: Claim) -> bool:
        return claim.running and claim.ticket.rest_until > self.number

    def catch_up(self, starved: list[Claim], sharing: list[Claim]) -> None:
        """Serves first those whose block or image did not fit last time."""
        for claim in starved:
            if claim.next_size() > self.budget:
                # Only the decodes draining can make room, so admit no more of them.
                self.closed = Reason.ALIGNMENT
                for later in sharing[sharing.index(claim) + 1 :]:
                    if not later.running:
                        later.usable = 0
                break
        self.deal(starved)

    def deal(self, claims: Iterable[Claim]) -> bool:
        """Gives each claim in turn its next block or image, if it fits. True if any did."""
        dealt = False
        for claim in sorted(claims, key=lambda claim: (claim.tokens, claim.ticket.turn)):
            size = claim.next_size()
            if 0 < size - claim.tokens <= self.budget:
                self.resize(claim, size)
                claim.ticket.turn = next(_turns)
                dealt = True
        return dealt

    def top_up(self, claims: Iterable[Claim]) -> None:
        """Hands what is left to whoever can use it."""
        for claim in sorted(claims, key=lambda claim: claim.ticket.turn):
            size = claim.round_down(claim.tokens + self.budget)
            if size > claim.tokens:
                self.resize(claim, size)
                claim.ticket.turn = next(_turns)
