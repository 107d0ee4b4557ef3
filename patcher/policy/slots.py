"""The `slots` policy: up to P prompts, at most L of them long, share each step evenly."""

from collections.abc import Sequence
from dataclasses import dataclass

from .admission import ANY_LENGTH, Admission
from .backlog import Rank
from .claims import Claim
from .reasons import Reason
from .step import Step
from .ticket import Request, Ticket


@dataclass(frozen=True)
class Slots:
    slots: int
    long_slots: int
    long_threshold: int
    by_priority: bool

    def rank(self, request: Request, ticket: Ticket) -> Rank:
        ticket.long = request.num_tokens - ticket.cached > self.long_threshold
        if self.by_priority:
            return (request.priority, request.arrival_time, request.request_id, ticket.place)
        return (ticket.place,)

    def may_stay_partial(self, ticket: Ticket, others: Sequence[Ticket]) -> bool:
        return self._obstacle(ticket.long, others) is None

    def plan(self, step: Step, admission: Admission) -> None:
        sharing = [claim for claim in step.claims if not step.is_resting(claim)]
        self._fill_slots(step, admission, sharing)
        if starved := [claim for claim in sharing if claim.ticket.starved]:
            step.catch_up(starved, sharing)
        self._share_evenly(step, admission, sharing)
        if step.budget:
            self._use_leftover(step, admission)
        holders = [claim.ticket for claim in step.unfinished]
        step.short_reason = self._obstacle(False, holders) or Reason.BUDGET
        step.long_reason = self._obstacle(True, holders) or Reason.BUDGET

    def _obstacle(self, long: bool, holders: Sequence[Ticket]) -> Reason | None:
        if len(holders) >= self.slots:
            return Reason.SLOTS
        if long and sum(holder.long for holder in holders) >= self.long_slots:
            return Reason.LONG_SLOTS
        return None

    def _draw(self, step: Step, admission: Admission, without_slot: int = 0) -> Claim | None:
        if len(step.unfinished) >= self.slots:
            return admission.draw(without_slot, without_slot) if without_slot else None
        long_full = sum([claim.ticket.long for claim in step.unfinished]) >= self.long_slots
        return admission.draw(ANY_LENGTH, without_slot if long_full else ANY_LENGTH)

    def _fill_slots(self, step: Step, admission: Admission, sharing: list[Claim]) -> None:
        while step.budget and (claim := self._draw(step, admission)):
            sharing.append(claim)

    def _share_evenly(self, step: Step, admission: Admission, sharing: list[Claim]) -> None:
        """Raises all slots together. A prompt that ends on the way passes its slot on."""
        while sharing:
            first = min(sharing, key=lambda claim: claim.usable - claim.tokens)
            rise = max(0, first.usable - first.tokens)
            if rise * len(sharing) > step.budget:
                break
            for claim in sharing:
                step.resize(claim, claim.tokens + rise)
            sharing.remove(first)
            self._fill_slots(step, admission, sharing)
        if sharing:
            share, spare = divmod(step.budget, len(sharing))
            for index, claim in enumerate(sharing):
                step.resize(claim, claim.round_down(claim.tokens + share + (index < spare)))
            while step.budget and step.deal(claim for claim in sharing if not claim.is_divisible):
                pass

    def _use_leftover(self, step: Step, admission: Admission) -> None:
        """Rounding and resting leave tokens over. A prompt that ends in them needs no slot."""
        step.top_up(claim for claim in step.claims if not step.is_resting(claim))
        while step.budget and (claim := self._draw(step, admission, without_slot=step.budget)):
            step.top_up([claim])
        step.top_up(step.claims)
