"""The `adaptive` policy: short prompts first, in steps that waste the least of everyone's time.

Each step serves the decodes, and then prompts in the order of `order`, for as long as `size` says.
Both count in seconds, which `step_time` learns from the server's own steps. It cannot help where
prompts are alike, and long prompts wait longer than under stock.

Tenants, flex work and the rest are objects of their own, which it calls through `feature`.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from ..config import Config
from ..log import logger
from ..step.admission import ANY_LENGTH, MOST_LOOKED_AT, Admission
from ..step.batch import PrefillBatch
from ..step.planner import Planner
from ..step.queue import Position
from ..step.reasons import Growth, Reason
from ..step.stats import StepRecord
from ..timeline import TimedStep
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import measure_decodes
from ..vllm_view.release import Release, Request, Scheduler
from ..vllm_view.state import Key, Rank, state_of, stretch_left
from . import order
from .feature import Feature
from .sampler import StepSampler
from .size import Limit, Waiters, encoder_tokens, least_size, size_chunk, step_limit
from .step_time import SAME, Price, StepTimeModel, Work

_Feature = TypeVar("_Feature", bound=Feature)

# The queue's lanes. Only features put requests in the first two.
HELD, FLEX, MAIN = range(3)
# One in this many steps of decodes alone is timed. They are most steps, and say little that is new.
TIME_DECODES_EVERY = 8
# Steps over the target before the log says so. The first may be so only as their cost is unknown.
_STEPS_BEFORE_WARNING = 20
_ADVICE = {
    Growth.UNREACHABLE: "the cheapest step that holds a prefill takes longer",
    Growth.THROUGHPUT: "shorter steps would cost too much throughput",
    Growth.WAIT: "prompts would wait too long",
    Growth.KV_ROOM: "the decodes would fill the KV cache before a prompt ends",
}


class Adaptive(Planner):
    num_lanes = 3
    lets_smaller_pass = True

    def __init__(
        self,
        scheduler: Scheduler,
        release: Release,
        config: Config,
        model: StepTimeModel,
        feature_kinds: Sequence[type[Feature]],
    ) -> None:
        """`model` has what earlier policies on this server have learned."""
        self.scheduler, self.release, self.config, self.model = scheduler, release, config, model
        self.sampler = StepSampler(model, release.pipeline_stages)
        # The price by which the queue is sorted. It follows the model's only in large jumps.
        self.price, self._next_pricing = model.price, 0
        # When steps are paced to end a prompt.
        self.aims_at = order.half_way
        self.times_decodes_every = TIME_DECODES_EVERY
        self.last_step: StepRecord | None = None
        self.last_output_s = 0.0
        # Of the last step that left prompts waiting: its time, and the prompt work that it did.
        self.full_step_s = self._full_step_work_s = 0.0
        self._peak = order.Peak()
        self._grown: Counter[str] = Counter()
        self._decodes_alone: Work | None = None
        self._feature_kinds = feature_kinds
        self.features: list[Feature] = []
        self._build_features()

    def feature(self, kind: type[_Feature]) -> _Feature:
        return next(each for each in self.features if isinstance(each, kind))

    def on_reconfigured(self) -> None:
        self._build_features()
        for feature in self.features:
            feature.on_reconfigured()

    def _build_features(self) -> None:
        built = {type(feature): feature for feature in self.features}
        kinds = (kind for kind in self._feature_kinds if kind in built or kind.is_wanted(self))
        self.features = [built.get(kind) or kind(self) for kind in kinds]

    # A request arrives, and gets its place in the queue.

    def refusal(self, request: Request) -> float | None:
        for feature in self.features:
            if (seconds := feature.refusal(request)) is not None:
                for each in self.features:
                    each.on_refused(request)
                return seconds
        return None

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        if is_new:
            self.start_waiting(request, now)
        elif request.num_tokens > request.num_prompt_tokens:
            # Preempted in the middle of its answer. As under stock, it goes on before new prompts.
            wait = state_of(request).wait
            wait.deadline = min(wait.deadline, wait.since)
        for feature in self.features:
            feature.on_queued(request, is_new, now)

    def start_waiting(self, request: Request, now: float, is_accepted: bool = True) -> None:
        wait = state_of(request).wait
        wait.since, wait.came_with, wait.price = now, stretch_left(request), self.price
        work_s = self.work_left(request)
        running = [self.work_left(r) for r in self.last_step.partial] if self.last_step else []
        ahead_s, backlog_s = (
            self.queue.work_up_to(most_s) + sum([s for s in running if s <= most_s])
            for most_s in (2 * work_s, math.inf)
        )
        if is_accepted:
            requests = len(self.scheduler.running) + len(self.queue) + 1
            self._peak.note_arrival(work_s, backlog_s, requests)
        wait.behind, wait.peak = ahead_s / work_s, max(1.0, self._peak.seconds / work_s)
        self._set_times(request)

    def _set_times(self, request: Request) -> None:
        order.set_times(state_of(request).wait, self.price)
        for feature in self.features:
            feature.move_deadline(request)

    def position(self, request: Request) -> Position:
        work_s = self.work_left(request)
        position = Position(self.key(request, work_s), MAIN, work_s)
        for feature in self.features:
            position = feature.position(request, position)
        return position

    def work_left(self, request: Request) -> float:
        """In seconds."""
        return self._price_for(request).of(*stretch_left(request))

    def _price_for(self, request: Request) -> Price:
        """It keeps the last price until a new one has reached its place in the queue."""
        price: Price = state_of(request).wait.price or self.price
        return price

    def key(self, request: Request, work_s: float) -> Key:
        state = state_of(request)
        return state.rank or self.rank(request), order.due(state.wait, work_s), state.attempt.place

    def key_of_chunk(self, chunk: Chunk) -> Key:
        """A prefix that others wait for is as urgent as they are."""
        key = self.key(chunk.request, self._price_for(chunk.request).of(chunk.start, chunk.left))
        hit = chunk.attempt.hit
        return min(key, hit.awaited_by) if chunk.start < hit.awaited_until else key

    def rank(self, request: Request) -> Rank:
        state = state_of(request)
        if not state.rank:
            rank: Rank = (False, request.priority if self.config.by_priority else 0)
            for feature in self.features:
                rank = feature.rank(request, rank)
            state.rank = rank
        return state.rank

    # A step begins.

    def before_step(self) -> tuple[Collection[Request], list[Request]]:
        for feature in self.features:
            feature.before_step()
        if self.scheduler.current_step >= self._next_pricing:
            self._follow_the_price()
        paused = {request for feature in self.features for request in feature.to_pause()}
        return paused, self._to_preempt()

    def _follow_the_price(self) -> None:
        """Sorts the queue afresh once the machine has become a fifth slower or faster."""
        old, new = self.price, self.model.price
        depth = self.scheduler.max_model_len // 2
        changes = new.per_token / old.per_token, new.of(depth, 1) / old.of(depth, 1)
        if max(changes) > SAME**2 or min(changes) < SAME**-2:
            self.price = new
            self._peak.scale(changes[0])
            started = [*self.scheduler.running, *chain(*self.release.other_queues)]
            # At a higher price all fall due later, so moving the last first keeps them in order.
            self.queue.start_reordering(self._reprice, started, last_first=changes[0] > 1)
            # However noisy the price, that moves one request a step on average.
            self._next_pricing = self.scheduler.current_step + len(self.queue)

    def _reprice(self, request: Request) -> None:
        state_of(request).wait.price = self.price
        if request.num_tokens == request.num_prompt_tokens:
            self._set_times(request)

    def _to_preempt(self) -> list[Request]:
        last = self.last_step
        if last and last.blocked and self.release.takes_new_requests():
            for feature in self.features:
                if victims := feature.in_the_way(last.blocked, last.closed is Reason.SEQUENCES):
                    return victims
        return [request for feature in self.features for request in feature.to_preempt()]

    def on_decodes_alone(self, paused: Collection[Request]) -> None:
        if self.scheduler.current_step % self.times_decodes_every == 0:
            self._decodes_alone = Work(measure_decodes(self.scheduler, paused))

    # The step is filled: take the next prompt, size its chunk, and stop when the time is used.

    def plan(self, batch: PrefillBatch, admission: Admission) -> None:
        for feature in self.features:
            feature.before_plan(batch)
        batch.lane_reasons |= {HELD: Reason.COLD_WAIT, FLEX: Reason.FLEX}
        work, limits = Work.of(batch.decodes, batch.taken), dict[object, Limit]()
        pending = {c: self.key_of_chunk(c) for c in batch.chunks if not batch.is_backing_off(c)}
        if self._was_wasted() and (able := [c for c in pending if not c.was_declined]):
            # The first to start is the likeliest to have taken what the declined ones lack.
            pending, batch.closed = {able[0]: pending[able[0]]}, Reason.DECLINED
        while batch.budget and (chunk := self._next(batch, admission, pending)):
            if chunk.was_declined and any(not other.was_declined for other in pending):
                # vLLM may decline it again, so it gets the smallest chunk and none of the time.
                batch.resize(chunk, chunk.round_down(min(least_size(chunk), batch.budget)))
                continue
            size = self._size(chunk, batch, work, limits)
            if not size and not work.prefill_tokens and chunk.next_size() > batch.budget:
                # Its next block or image fits only once decodes have ended, so start no more.
                batch.closed = Reason.ALIGNMENT
                continue
            batch.resize(chunk, size)
            if size:
                work = work.with_chunk(chunk.start, size, encoder_tokens(chunk, size))
            if size < chunk.usable and (reason := self._reason_to_stop(chunk, batch)):
                batch.shortage = reason
                break
        if not work.prefill_tokens:
            # An early retry takes time from nobody.
            backing_off = filter(batch.is_backing_off, batch.chunks)
            if chunk := min(backing_off, key=self.key_of_chunk, default=None):
                batch.resize(chunk, self._size(chunk, batch, work, limits))

    def _was_wasted(self) -> bool:
        """Whether vLLM declined every chunk of the last step."""
        last = self.last_step
        return bool(last and not last.chunks and any(c.was_declined for c in last.empty_chunks))

    def _next(
        self, batch: PrefillBatch, admission: Admission, pending: dict[Chunk, Key]
    ) -> Chunk | None:
        """The first in order among the running prompts, which are `pending`, and the waiting."""
        while True:
            rival, waiters = min(pending.values(), default=None), admission.new_prefix_waiters
            if admitted := self._admit_next(batch, admission, rival):
                return admitted
            if not pending:
                return None
            if admission.new_prefix_waiters == waiters:
                break
            pending.update({chunk: self.key_of_chunk(chunk) for chunk in pending})
        best = min(pending, key=pending.__getitem__)
        del pending[best]
        return best

    def _admit_next(
        self, batch: PrefillBatch, admission: Admission, before: Key | None
    ) -> Chunk | None:
        for feature in self.features:
            feature.before_admission(batch)
        admitted = admission.admit_next((0, 0, ANY_LENGTH), before)
        for feature in self.features:
            admitted = admitted or feature.admit_more(batch, admission, before)
        return admitted

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        return max([each.blocks_to_leave(request, batch) for each in self.features], default=0.0)

    def steps_to_finish(self, chunk: Chunk, budget: int) -> float:
        steps = super().steps_to_finish(chunk, budget)
        if not self._full_step_work_s or state_of(chunk.request).wait.deadline < self.now:
            return steps  # For an overdue prompt, steps can grow to the whole budget.
        return max(steps, self.price.of(chunk.start, chunk.left) / self._full_step_work_s)

    def _size(self, chunk: Chunk, batch: PrefillBatch, work: Work, limits: dict[Any, Limit]) -> int:
        """`work` is what the step has so far, and `limits` are those that it has worked out."""
        waiters = self._waiters(chunk, batch)
        for feature in self.features:
            if own := feature.own_limit(chunk, batch, waiters):
                return size_chunk(self.model, chunk, batch.budget, work, own, waiters)
        if (limit := limits.get(kind := (waiters.decodes > 0, waiters.target_s))) is None:
            limit = limits[kind] = self.limit(chunk, batch, waiters)
        size = size_chunk(self.model, chunk, batch.budget, work, limit, waiters)
        if size:
            batch.target_s, batch.growth = waiters.target_s, limit.growth or batch.growth
        return size

    @property
    def target_s(self) -> float:
        """For one step. In a pipeline, a request's tokens are a step apart for each stage."""
        return self.config.target_itl_ms / 1000 / self.release.pipeline_stages or math.inf

    def _waiters(self, chunk: Chunk, batch: PrefillBatch) -> Waiters:
        target_s = self.target_s
        waiters = Waiters(
            batch.decodes,
            # A prompt that ends in this step awaits its first token as a decode does its next.
            batch.decodes.requests + len(batch.starting),
            max(1, batch.num_prompts(len(self.queue.lanes[MAIN]) + batch.num_admitted)),
            target_s,
            target_s < math.inf,
            partial(self.urgency, batch),
            partial(self._tokens_in_hand, batch),
        )
        for feature in self.features:
            waiters = feature.waiters(chunk, batch, waiters)
        return waiters

    def limit(self, chunk: Chunk, batch: PrefillBatch, waiters: Waiters) -> Limit:
        budget = max(1, batch.budget_offered)
        limit = step_limit(self.model, chunk.start, chunk.block, budget, waiters)
        steps = sum([self.steps_to_finish(c, budget) for c in batch.unfinished])
        # The cache must last until the prompts end, and as long again if this one's answer does.
        if batch.room.runs_out_within(steps + min(steps, chunk.request.max_tokens)):
            limit = Limit(math.inf, Growth.KV_ROOM)
        for feature in self.features:
            limit = feature.step_limit(waiters, limit)
        return limit

    def urgency(self, batch: PrefillBatch) -> float:
        """The share of the time that must go to prompts, for the most pressed to end in time."""
        urgency = work_s = 0.0
        for position, request in sorted(self._prompts_in_hand(batch)):
            if position.work:
                work_s += position.work
                left_s = self.aims_at(state_of(request).wait) - self.now
                for feature in self.features:
                    left_s = feature.time_left_s(request, work_s, left_s)
                urgency = max(urgency, work_s / max(left_s, work_s))
        return urgency

    def _tokens_in_hand(self, batch: PrefillBatch) -> int:
        return sum([stretch_left(request)[1] for _, request in self._prompts_in_hand(batch)])

    def _prompts_in_hand(self, batch: PrefillBatch) -> list[tuple[Position, Request]]:
        """Those that a longer step would serve. It would not help those that lack room."""
        prompts = [(self.position(chunk.request), chunk.request) for chunk in batch.unfinished]
        if not (self.last_step and self.last_step.blocked):
            sequences = batch.free_sequences - batch.num_admitted
            waiting = self.queue.lanes[MAIN][: min(MOST_LOOKED_AT, sequences)]
            prompts += [(self.queue.position_of(request), request) for _, request in waiting]
        return prompts

    def _reason_to_stop(self, chunk: Chunk, batch: PrefillBatch) -> Reason | None:
        """None if the chunk was cut for the lack of a whole block, and not for time."""
        size = chunk.num_new_tokens
        most = chunk.round_down(size + batch.budget)
        if most <= size or not (size or most >= least_size(chunk)):
            return None
        reason: Reason | None = Reason.TARGET
        for feature in self.features:
            reason = feature.after_cut(chunk, reason)
        return reason

    # vLLM has scheduled the step, and later its output comes.

    def on_scheduled(self, output: Any, step: StepRecord | None, timed: TimedStep | None) -> None:
        work, self._decodes_alone, self.last_step = self._decodes_alone, None, step
        if step:
            chunks = [chunk[1:] for chunk in step.chunks]
            work = Work.of(step.decodes, chunks, self.release.encoder_tokens(output))
            if step.shortage is not Reason.BUDGET and chunks and step.decodes.requests:
                self.full_step_s = self.model.predict(work)
                self._full_step_work_s = sum([self.price.of(*chunk) for chunk in chunks])
            if step.growth and (seconds := self.model.predict(work)) > step.target_s:
                self._note_growth(step.growth, seconds, step.target_s)
        if timed:
            self.sampler.on_scheduled(timed, work, step.target_s if step else self.target_s)
        for feature in self.features:
            feature.on_scheduled(output, step)

    def on_output(self, timed: TimedStep | None) -> None:
        self.last_output_s = self.now
        if timed:
            self.sampler.on_output(timed)

    @property
    def pace(self) -> float:
        """The seconds that a second of prompt work now takes, beside the decodes."""
        return self.full_step_s / self._full_step_work_s if self._full_step_work_s else 1.0

    def counters(self) -> dict[str, float]:
        counters = self.sampler.totals | self._grown
        for feature in self.features:
            counters |= feature.counters()
        return counters

    def gauges(self, running: Sequence[Request]) -> dict[str, float]:
        work_s = self.queue.work_up_to(math.inf) + sum([self.position(r).work for r in running])
        return {"backlog_seconds": work_s * self.pace, "held_requests": len(self.queue.lanes[HELD])}

    def _note_growth(self, growth: Growth, seconds: float, target_s: float) -> None:
        self._grown[name := f"grown_steps/{growth}"] += 1
        if self._grown[name] == _STEPS_BEFORE_WARNING:
            logger.warning(
                "vllm-prefill: steps take %.0f ms, over the target of %g ms, because %s. "
                "vllm:prefill_policy_grown_steps_total counts them. Raise --target-itl-ms, "
                "lower --max-num-seqs or add capacity.",
                1000 * seconds,
                1000 * target_s,
                _ADVICE[growth],
            )
