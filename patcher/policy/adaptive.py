"""The `adaptive` policy: least work first, in steps sized to a target time."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence

from .admission import ANY_LENGTH, Admission
from .backlog import Rank
from .claims import Claim
from .reasons import Reason
from .step import Step
from .step_time import StepTimeModel, Work
from .ticket import Request, Ticket

# A prompt with n tokens left can be overtaken only by those that arrive before
# AGEING * n more prompt tokens have been computed.
AGEING = 4
# Steps aim just under the target, so that a request's mean is not over it by noise alone.
_AIM = 0.97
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

    def rank(self, request: Request, ticket: Ticket) -> Rank:
        ticket.long = True  # the shelf whose cache hits are kept up to date
        return self._rank(request, ticket, request.num_tokens - ticket.cached)

    def may_stay_partial(self, ticket: Ticket, others: Sequence[Ticket]) -> bool:
        return True

    def plan(self, step: Step, admission: Admission) -> None:
        limit = self._time_limit(Work.of(step.decodes)) if step.decodes.waiting else math.inf
        work = Work.of(step.decodes, step.chunks_before)
        pending = [claim for claim in step.claims if not step.is_resting(claim)]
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

    def _rank(self, request: Request, ticket: Ticket, left: int) -> Rank:
        priority = request.priority if self._by_priority else 0
        return (priority, ticket.arrived_at + AGEING * left, ticket.place)

    def _rank_of(self, claim: Claim) -> Rank:
        ticket = claim.ticket
        rank = self._rank(claim.request, ticket, claim.left)
        return min(rank, ticket.lent_rank) if claim.start < ticket.lent_until else rank

    def _next(self, admission: Admission, pending: list[Claim]) -> Claim | None:
        """The best of the running prefills and the waiting requests."""
        rival = min(map(self._rank_of, pending), default=None)
        if drawn := admission.draw(ANY_LENGTH, ANY_LENGTH, before=rival):
            return drawn
        if not pending:
            return None
        best = min(pending, key=self._rank_of)  # drawing may have lent one a better rank
        pending.remove(best)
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

        def seconds(tokens: int) -> float:
            return model.predict(work.with_chunk(claim.start, tokens))

        trusted = max(_FIRST_CHUNK, 2 * model.largest_prefill) - work.prefill_tokens
        tokens = max(0, min(most, trusted))
        if seconds(tokens) > limit:
            tokens = bisect_right(range(1, tokens), limit, key=seconds)
        if work.prefill_tokens:
            return claim.round_down(tokens) if tokens >= min(_LEAST_CHUNK, claim.usable) else 0
        # The step's first prompt always advances, by a whole block or image if it must.
        least = max(_LEAST_CHUNK, claim.next_size())
        return claim.round_down(min(most, max(tokens, least)))
