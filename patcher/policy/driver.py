"""The object that the patched `schedule()` calls: plans a step, then holds vLLM to the plan.

A plan is a forecast. vLLM may still cut or decline a chunk, so the limits are checked again
on its real numbers, and budget that it leaves unused is planned again for those waiting.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Protocol

from .admission import Admission
from .backlog import Rank
from .cache import CacheView
from .claims import Claim, Cutter
from .decodes import Decodes, measure_decodes, prefill_budget
from .queues import Queues
from .reasons import Reason
from .report import count_reasons, reasons_by_request
from .step import Step
from .step_time import Work
from .ticket import Request, Scheduler, Ticket, ticket_of
from .timer import StepTimer

# Steps without prefills are most steps, and say little that is new.
_TIME_DECODES_EVERY = 8


class Planner(Protocol):
    def rank(self, request: Request, ticket: Ticket) -> Rank:
        """Classifies a waiting request on its ticket, and gives its position in the queue."""

    def may_stay_partial(self, ticket: Ticket, others: Sequence[Ticket]) -> bool:
        """Whether one more prompt may be left part-way through, beside `others`."""

    def plan(self, step: Step, admission: Admission) -> None:
        """Sizes the step's claims, and draws new ones."""


class PrefillPolicy:
    def __init__(
        self, scheduler: Scheduler, planner: Planner, timer: StepTimer | None = None
    ) -> None:
        self.planner = planner
        self.timer = timer
        # For each reason, how many requests it has held back, summed over steps.
        self.passed_over: Counter[Reason] = Counter()
        self._scheduler = scheduler
        self._cache = CacheView(scheduler)
        self._cutter = Cutter(scheduler)
        self._queues = Queues(scheduler, self._cache, planner.rank)
        self._backlog = self._queues.backlog
        self._look_ups_due = 0
        self._reported: dict[str, float] = {}
        # The rest describes the present step.
        self._active = False
        self._decodes_alone: Decodes | None = None
        self._budget = 0
        self._throttled = False
        self._scheduled: dict[str, int] = {}
        self._claims: dict[Request, Claim] = {}
        self._offers: deque[Request] = deque()
        self._unanswered: dict[Request, None] = {}
        self._partial: list[Ticket] | None = None

    def begin_step(self, token_budget: int, throttled: bool, scheduled: dict[str, int]) -> None:
        """`scheduled` is vLLM's own tokens-by-request, which it fills as the step goes on."""
        scheduler, queues = self._scheduler, self._queues
        prefilling = [request for request in scheduler.running if request.is_prefill_chunk]
        self._claims = {}
        self._active = bool(prefilling or self._backlog or any(queues.others))
        self._decodes_alone = None
        if not self._active:
            if self.timer and scheduler.current_step % _TIME_DECODES_EVERY == 0:
                self._decodes_alone = measure_decodes(scheduler)
            return
        self._budget, self._throttled, self._scheduled = token_budget, throttled, scheduled
        self._partial = None
        self._unanswered = {}
        holders = [self._cutter.claim(r, r.num_computed_tokens, running=True) for r in prefilling]
        decodes = measure_decodes(scheduler)
        budget = prefill_budget(scheduler, token_budget, decodes)
        queues.begin(Step(scheduler.current_step, budget, holders, decodes, frozen=throttled))
        queues.absorb_skipped()
        self._backlog.release_holds()
        if self._look_ups_due:
            self._look_ups_due -= 1
            self._backlog.look_again()
        self._plan()
        step = queues.step
        if step.budget == token_budget and step.claims:
            # No chunk that the policy would choose fits even an empty step: let vLLM cut.
            step.resize(step.claims[0], min(token_budget, step.claims[0].left))
        self._take_plan()

    def next_chunk(self, request: Request, tokens: int) -> int:
        claim = self._claims.get(request)
        return min(tokens, claim.tokens) if claim else 0

    def begin_admission(self) -> None:
        if self._active:
            self._backlog.show_only(self._next_offer)

    def first_chunk(self, request: Request, computed: int, tokens: int) -> int:
        claim = self._claims.get(request)
        # Without a grant it is about to be passed over. With one token left, anything more
        # is a speculative window, which must stay whole.
        if claim is None or not claim.tokens or request.num_tokens - computed <= 1:
            return tokens
        if claim.ticket.checkpoint:
            self._mark_checkpoint(claim)
        return min(tokens, claim.tokens)

    def admits(self, request: Request, computed: int, tokens: int) -> bool:
        self._unanswered.pop(request, None)
        ticket = ticket_of(request)
        if ticket.cached != computed:
            ticket.cached = computed
            self.planner.rank(request, ticket)
        claim = self._claims.get(request)
        if claim is None or not claim.tokens:
            return False
        end = computed + tokens
        if end < request.num_tokens:
            off_plan = end != claim.start + claim.tokens
            if off_plan and any(low < end < high for low, high in claim.spans):
                return False
            if self._partial is None:
                self._partial = [ticket_of(other) for other in self._left_partial()]
            if not self.planner.may_stay_partial(ticket, self._partial):
                return False
            self._partial.append(ticket)
        claim.approved = True
        return True

    def end_admission(self) -> None:
        self._backlog.show_only(None)

    def end_step(self, output: object) -> None:
        if not self._active:
            if self._decodes_alone:
                self._start_timer(output, self._decodes_alone, [])
            return
        step = self._queues.step
        if self.timer:
            self._start_timer(output, step.decodes, self._chunks_taken())
        for request, claim in self._claims.items():
            tokens = self._scheduled.get(request.request_id, 0)
            self._settle(claim, tokens, step.number)
            if not tokens and request in self._backlog:
                self._backlog.shelve(request)
        # Where no slot was free for anyone, the next in line is looked up when one is.
        if step.finished and step.long_reason is not Reason.SLOTS:
            self._look_ups_due = len(self._backlog.long)
        self._cache.forget_expected()
        count_reasons(self.passed_over, self._queues, self._claims, self._scheduled)

    def step_done(self, output: object) -> None:
        if self.timer:
            self.timer.finish(output)

    def take_metrics(self) -> dict[str, float]:
        """What `PolicyMetrics.record` takes."""
        totals: dict[str, float] = {str(reason): n for reason, n in self.passed_over.items()}
        if self.timer:
            totals |= self.timer.totals
        gains = {
            name: total - earlier
            for name, total in totals.items()
            if total > (earlier := self._reported.get(name, 0))
        }
        self._reported = totals
        partial = [ticket_of(r) for r in self._scheduler.running if r.is_prefill_chunk]
        long = 0 if self.timer else sum(ticket.long for ticket in partial)
        return gains | {"slots_in_use": len(partial), "long_slots_in_use": long}

    def explain(self) -> dict[str, Reason]:
        """Why each prompt got nothing in the last step, by request id. Walks the whole queue."""
        if not self._active:
            return {}
        return reasons_by_request(self._queues, self._claims, self._scheduled)

    def _chunks_taken(self) -> list[tuple[int, int]]:
        """Where each chunk scheduled so far starts, and its size."""
        scheduled = self._scheduled
        return [
            (claim.start if claim.running else claim.ticket.cached, scheduled[request.request_id])
            for request, claim in self._claims.items()
            if request.request_id in scheduled
        ]

    def _start_timer(self, output: object, decodes: Decodes, chunks: list[tuple[int, int]]) -> None:
        if self.timer and (decodes.tokens or chunks):
            self.timer.start(output, Work.of(decodes, chunks))

    def _plan(self) -> None:
        admission = Admission(self._scheduler, self._queues, self._cache, self._cutter)
        self.planner.plan(self._queues.step, admission)

    def _take_plan(self) -> None:
        self._offers.clear()
        for claim in self._queues.step.claims:
            self._claims[claim.request] = claim
            if claim.running:
                if claim.ticket.checkpoint:
                    self._mark_checkpoint(claim)
            elif claim.tokens and claim.request in self._backlog:
                self._offers.append(claim.request)
            elif claim.tokens:
                self._unanswered[claim.request] = None

    def _next_offer(self) -> Request | None:
        offers = self._offers
        if not offers and self._fell_short():
            self._plan_again()
        if not offers:
            return None
        self._unanswered[offers[0]] = None
        return offers.popleft()

    def _fell_short(self) -> bool:
        queues = self._queues
        # vLLM has yet to visit whatever is still in its other queues.
        if not (self._backlog.short or self._backlog.long) or any(queues.others):
            return False
        scheduled = self._scheduled
        return any(scheduled.get(c.request.request_id, 0) < c.tokens for c in queues.step.claims)

    def _plan_again(self) -> None:
        scheduled = self._scheduled
        holders = [
            self._cutter.claim(r, r.num_computed_tokens + scheduled.get(r.request_id, 0), True)
            for r in self._left_partial()
        ]
        previous = self._queues.step
        budget = self._budget - sum(scheduled.values())
        step = Step(previous.number, budget, holders, previous.decodes, frozen=True)
        step.chunks_before = self._chunks_taken()
        step.closed = previous.closed
        self._queues.begin(step)
        self._cache.forget_expected()
        self._plan()
        self._take_plan()

    def _left_partial(self) -> list[Request]:
        scheduled = self._scheduled
        holders = (claim.request for claim in self._queues.step.holders)
        return [
            request
            for request in dict.fromkeys((*holders, *self._claims))
            if request.status.name == "RUNNING"
            and request.num_computed_tokens + scheduled.get(request.request_id, 0)
            < request.num_tokens
        ]

    def _mark_checkpoint(self, claim: Claim) -> None:
        """Newer releases keep recurrent state only at a boundary known to be shared."""
        checkpoint = claim.ticket.checkpoint
        boundary = getattr(claim.request, "shared_prefix_boundary", None)
        if boundary is not None and boundary <= claim.start < checkpoint:
            claim.request.shared_prefix_boundary = checkpoint

    def _settle(self, claim: Claim, tokens: int, step_number: int) -> None:
        ticket = claim.ticket
        if self._throttled and not tokens:
            return  # nobody's turn: every prompt was held back alike
        ticket.starved = not tokens and not claim.is_divisible
        if tokens:
            ticket.rest = ticket.rest_until = 0
        elif claim.approved:
            ticket.kv_margin += 1
        elif claim.tokens and (claim.running or claim.request in self._unanswered):
            ticket.decline(step_number)
