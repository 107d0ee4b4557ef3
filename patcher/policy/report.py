"""Reads from a finished step why each prompt got nothing."""

from collections import Counter
from collections.abc import Iterator

from .backlog import Shelf
from .claims import Claim
from .queues import Queues
from .reasons import Reason
from .ticket import Request, ticket_of


def reasons_by_request(
    queues: Queues, claims: dict[Request, Claim], scheduled: dict[str, int]
) -> dict[str, Reason]:
    reasons = {r: reason for shelf, reason in _shelves(queues) for _, r in shelf}
    for queue in queues.others:
        for request in queue:
            reasons[request] = queues.reason_elsewhere(request)
    reasons |= _considered(queues, claims, scheduled)
    return {request.request_id: reason for request, reason in reasons.items()}


def count_reasons(
    counts: Counter[Reason], queues: Queues, claims: dict[Request, Claim], scheduled: dict[str, int]
) -> None:
    """Adds what `reasons_by_request` says of the backlog and the claims, without walking them."""
    for shelf, reason in _shelves(queues):
        if shelf:
            counts[reason] += len(shelf)
    for request, reason in _considered(queues, claims, scheduled).items():
        counts[reason] += 1
        if request in queues.backlog:
            counts[queues.step.reason_for(ticket_of(request).long)] -= 1


def _shelves(queues: Queues) -> Iterator[tuple[Shelf, Reason]]:
    backlog, step = queues.backlog, queues.step
    yield backlog.short, step.reason_for(long=False)
    yield backlog.long, step.reason_for(long=True)
    for hold in backlog.holds.values():
        yield hold.shelf, hold.reason


def _considered(
    queues: Queues, claims: dict[Request, Claim], scheduled: dict[str, int]
) -> dict[Request, Reason]:
    step = queues.step
    reasons = dict(step.passed_over)
    for claim in (*step.holders, *claims.values()):
        if claim.request.request_id in scheduled:
            continue
        if claim.tokens or claim.request not in claims or step.is_resting(claim):
            reasons[claim.request] = Reason.DECLINED
        elif claim.is_divisible or not step.budget_offered or step.shortage is Reason.TARGET:
            reasons[claim.request] = step.shortage
        else:
            reasons[claim.request] = Reason.ALIGNMENT
    return reasons
