"""The `adaptive` policy: least work first, in steps sized to a target time."""

import math
from collections.abc import Callable, Sequence

from .admission import ANY_LENGTH, Admission
from .ageing import Ageing
from .backlog import Backlog, Rank
from .claims import Claim
from .reasons import Reason
from .step import Step
from .step_time import StepTimeModel, Work
from .ticket import Request, Ticket

# Steps aim just under the target, so that a request's mean is not over it by noise alone.
_AIM = 0.98
# A step may run this much longer if that ends a prompt, and so saves it a whole step.
_STRETCH = 1.1
# Where decodes leave no time, prefills still get this much on top of them.
_LEAST_EXTRA_TIME = 0.1
_LEAST_CHUNK = 32
# Until larger chunks have been timed, the model is not trusted far beyond those that have.
_FIRST_CHUNK = 256
_STEPS_OVER_BEFORE_WARNING = 20


class Adaptive:
    def __init__(
        self, step_seconds: float, model: StepTimeModel, by_priority: bool, warn: Callable[[], None]
    ) -> None:
        """`warn` is called once, if decodes alone come to take longer than a step should."""
        self._step_seconds = step_seconds
        self._model = model
        self._by_priority = by_priority
        self._warn: Callable[[], None] | None = warn
        self._steps_over = 0
        self._ageing = Ageing()

    def rank(self, request: Request, ticket: Ticket) -> Rank:
        ticket.long = True  # the shelf whose cache hits are kept up to date
        ticket.work = self._model.work(ticket.cached, max(1, request.num_tokens - ticket.cached))
        if ticket.deadline is None:
            self._ageing.watch(request, ticket)
        return self._rank(request, ticket, ticket.work)

    def may_stay_partial(self, ticket: Ticket, others: Sequence[Ticket]) -> bool:
        return True

    def plan(self, step: Step, admission: Admission) -> None:
        limit = self._time_limit(Work.of(step.decodes)) if step.decodes.waiting else math.inf
        work = Work.of(step.decodes, step.chunks_before)
        self._age(step, admission.backlog)
        pending = {c: self._rank_of(c) for c in step.claims if not step.is_resting(c)}
        while step.budget and (claim := self._next(admission, pending)):
            size = self._size(claim, step.budget, work, limit)
            if not size and not work.prefill_tokens and claim.next_size() > step.budget:
                # Only the decodes draining can make room, so admit no more of them.
                step.closed = Reason.ALIGNMENT
                continue
            step.resize(claim, size)
            work = work.with_chunk(claim.start, size)
            if size < claim.usable:
                if size < claim.round_down(size + step.budget):
                    step.shortage = step.long_reason = Reason.TARGET
                break
        if not work.prefill_tokens:
            for claim in sorted(filter(step.is_resting, step.claims), key=self._rank_of)[:1]:
                step.resize(claim, self._size(claim, step.budget, work, limit))
        served = (self._model.work(claim.start, claim.tokens) for claim in step.claims)
        self._ageing.note_served(sum(served))

    def _age(self, step: Step, backlog: Backlog) -> None:
        running = sum(self._model.work(claim.start, claim.left) for claim in step.holders)
        self._ageing.note_backlog(backlog.work + running)
        for request in self._ageing.due():
            backlog.rank_again(request)

    def _rank(self, request: Request, ticket: Ticket, work: float) -> Rank:
        priority = request.priority if self._by_priority else 0
        return (priority, *self._ageing.urgency(ticket, work), ticket.place)

    def _rank_of(self, claim: Claim) -> Rank:
        ticket = claim.ticket
        rank = self._rank(claim.request, ticket, self._model.work(claim.start, claim.left))
        return min(rank, ticket.lent_rank) if claim.start < ticket.lent_until else rank

    def _next(self, admission: Admission, pending: dict[Claim, Rank]) -> Claim | None:
        """The best of the running prefills and the waiting requests."""
        rival = min(pending.values(), default=None)
        if drawn := admission.draw(ANY_LENGTH, ANY_LENGTH, before=rival):
            return drawn
        if not pending:
            return None
        # Ranked afresh, as drawing may have lent one a better rank.
        best = min(pending, key=self._rank_of) if len(pending) > 1 else next(iter(pending))
        del pending[best]
        return best

    def _time_limit(self, decodes: Work) -> float:
        alone = self._model.predict(decodes)
        self._steps_over = self._steps_over + 1 if alone > self._step_seconds else 0
        if self._warn and self._steps_over >= _STEPS_OVER_BEFORE_WARNING:
            self._warn()
            self._warn = None
        return max(_AIM * self._step_seconds, (1 + _LEAST_EXTRA_TIME) * alone)

    def _size(self, claim: Claim, budget: int, work: Work, limit: float) -> int:
        most = min(claim.usable, budget)
        if limit == math.inf:
            return claim.round_down(most)
        model = self._model
        trusted = max(_FIRST_CHUNK, 2 * model.largest_prefill) - work.prefill_tokens
        tokens = max(0, min(most, trusted))
        if tokens < claim.left or tokens > model.most_tokens(work, claim.start, limit * _STRETCH):
            tokens = int(min(tokens, model.most_tokens(work, claim.start, limit)))
        if work.prefill_tokens:
            return claim.round_down(tokens) if tokens >= min(_LEAST_CHUNK, claim.usable) else 0
        # The step's first prompt always advances, by a whole block or image if it must.
        least = max(_LEAST_CHUNK, claim.next_size())
        return claim.round_down(min(most, max(tokens, least)))
