"""The `adaptive` policy: short prompts first, in steps that waste the least of everyone's time.

Each step serves the decodes, and then prompts in the order of `order`, for as long as `size` says.
Both count in seconds, which `step_time` learns from the server's own steps. It cannot help where
prompts are alike, and long prompts wait longer than under stock.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from ..config import Config
from ..log import logger
from ..step.admission import ANY_LENGTH, MOST_LOOKED_AT, Admission
from ..step.batch import PrefillBatch
from ..step.planner import Planner
from ..step.queue import Position
from ..step.reasons import Growth, Reason
from ..step.stats import StepRecord
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import measure_decodes
from ..vllm_view.release import Release, Request, Scheduler
from ..vllm_view.state import Key, state_of, stretch_left
from . import order
from .size import Limit, Waiters, encoder_tokens, least_size, size_chunk, step_limit
from .step_time import SAME, StepTimeModel, Work
from .timer import StepTimer

# The queue's lanes. The first two are for features.
HELD, FLEX, MAIN = range(3)
# Steps without prefills are most steps, and say little that is new.
_TIME_DECODES_EVERY = 8
# The first steps on a machine may grow only because their cost is not yet known.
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
    ) -> None:
        """`model` holds what earlier policies on this server have learned."""
        self.config = config
        self._scheduler = scheduler
        self._release = release
        # In a pipeline, a request's tokens are as many steps apart as there are stages.
        self._stages = release.pipeline_stages
        self._model = model
        self._timer = StepTimer(self._model, self._stages)
        # Keys compare only if one price made them all, so this follows the model's in jumps.
        self._price, self._next_pricing = self._model.price, 0
        self._peak = order.Peak()
        self._grown: Counter[str] = Counter()
        self._decodes_alone: Work | None = None
        self._last_step: StepRecord | None = None
        # Of the last step that left prompts waiting: its time, and the work that it did.
        self._full_step_s = self._full_step_work_s = 0.0

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        if is_new:
            self._start_waiting(request, now)
        elif request.num_tokens > request.num_prompt_tokens:
            wait = state_of(request).wait  # stock too resumes an answer first
            wait.deadline = min(wait.deadline, wait.since)

    def position(self, request: Request) -> Position:
        work_s = self._work_left(request)
        return Position(self._key(request, work_s), MAIN, work_s)

    def before_step(self) -> tuple[Collection[Request], list[Request]]:
        if self._scheduler.current_step >= self._next_pricing:
            self._follow_the_price()
        return (), []

    def plan(self, batch: PrefillBatch, admission: Admission) -> None:
        batch.lane_reasons |= {HELD: Reason.COLD_WAIT, FLEX: Reason.FLEX}
        work, limits = Work.of(batch.decodes, batch.taken), dict[object, Limit]()
        pending = {c: self._key_of(c) for c in batch.chunks if not batch.is_backing_off(c)}
        if self._was_wasted() and (able := [c for c in pending if not c.was_declined]):
            # The first to start is the likeliest to hold what the others lack.
            pending, batch.closed = {able[0]: pending[able[0]]}, Reason.DECLINED
        while batch.budget and (chunk := self._next(batch, admission, pending)):
            if chunk.was_declined and any(not other.was_declined for other in pending):
                # vLLM may decline it again, so it is asked about the least, and takes no time.
                batch.resize(chunk, chunk.round_down(min(least_size(chunk), batch.budget)))
                continue
            size = self._size(chunk, batch, work, limits)
            if not size and not work.prefill_tokens and chunk.next_size() > batch.budget:
                # Only the decodes draining can make room, so admit no more of them.
                batch.closed = Reason.ALIGNMENT
                continue
            batch.resize(chunk, size)
            if size:
                work = work.with_chunk(chunk.start, size, encoder_tokens(chunk, size))
            if size < chunk.usable and self._ends_the_step(chunk, batch):
                break
        if not work.prefill_tokens:
            for chunk in sorted(filter(batch.is_backing_off, batch.chunks), key=self._key_of)[:1]:
                batch.resize(chunk, self._size(chunk, batch, work, limits))

    def steps_to_finish(self, chunk: Chunk, budget: int) -> float:
        steps = super().steps_to_finish(chunk, budget)
        if not self._full_step_work_s or state_of(chunk.request).wait.deadline < self.now:
            return steps  # steps can grow that far
        return max(steps, self._price.of(chunk.start, chunk.left) / self._full_step_work_s)

    def on_decodes_alone(self, paused: Collection[Request]) -> None:
        if self._scheduler.current_step % _TIME_DECODES_EVERY == 0:
            self._decodes_alone = Work(measure_decodes(self._scheduler, paused))

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        work, self._decodes_alone, self._last_step = self._decodes_alone, None, step
        if step:
            chunks = [chunk[1:] for chunk in step.chunks]
            work = Work.of(step.decodes, chunks, self._release.encoder_tokens(output))
            if step.shortage is not Reason.BUDGET and chunks and step.decodes.requests:
                self._full_step_s = self._model.predict(work)
                self._full_step_work_s = sum([self._price.of(*chunk) for chunk in chunks])
            if step.growth and (seconds := self._model.predict(work)) > step.target_s:
                self._note_growth(step.growth, seconds, step.target_s)
        if output.total_num_scheduled_tokens:
            self._timer.start(output, work, step.target_s if step else self._target_s, self.now)

    def on_output(self, output: object) -> None:
        self._timer.finish(output, self.now)

    def counters(self) -> dict[str, float]:
        return self._timer.totals | self._grown

    def gauges(self, running: Sequence[Request]) -> dict[str, float]:
        work_s = self.queue.work_up_to(math.inf) + sum([self.position(r).work for r in running])
        pace = self._full_step_s / self._full_step_work_s if self._full_step_work_s else 1.0
        return {"backlog_seconds": work_s * pace}

    @property
    def _target_s(self) -> float:
        return self.config.target_itl_ms / 1000 / self._stages or math.inf

    def _start_waiting(self, request: Request, now: float, is_accepted: bool = True) -> None:
        wait = state_of(request).wait
        wait.since, wait.came_with = now, stretch_left(request)
        work_s = self._work_left(request)
        running = [self._work_left(r) for r in self._last_step.partial] if self._last_step else []
        ahead_s, backlog_s = (
            self.queue.work_up_to(most_s) + sum([s for s in running if s <= most_s])
            for most_s in (2 * work_s, math.inf)
        )
        if is_accepted:
            self._peak.note_arrival(
                work_s, backlog_s, len(self._scheduler.running) + len(self.queue) + 1
            )
        wait.behind, wait.peak = ahead_s / work_s, max(1.0, self._peak.seconds / work_s)
        self._set_times(request)

    def _set_times(self, request: Request) -> None:
        order.set_times(state_of(request).wait, self._price)

    def _follow_the_price(self) -> None:
        old, new = self._price, self._model.price
        depth = self._scheduler.max_model_len // 2
        changes = new.per_token / old.per_token, new.of(depth, 1) / old.of(depth, 1)
        if max(changes) > SAME**2 or min(changes) < SAME**-2:
            self._price = new
            self._peak.scale(changes[0])
            for request in self._scheduler.requests.values():
                if request.num_tokens == request.num_prompt_tokens:
                    self._set_times(request)
            self.queue.reorder_all()
            # However noisy the price, that moves one request a step on average.
            self._next_pricing = self._scheduler.current_step + len(self.queue)

    def _was_wasted(self) -> bool:
        """Whether vLLM declined every chunk of the last step."""
        last = self._last_step
        return bool(last and not last.chunks and any(c.was_declined for c in last.empty_chunks))

    def _work_left(self, request: Request) -> float:
        return self._price.of(*stretch_left(request))

    def _rank(self, request: Request) -> tuple[int, int]:
        """Lower goes first, whatever the work or the wait."""
        return 0, request.priority if self.config.by_priority else 0

    def _key(self, request: Request, work_s: float) -> Key:
        state = state_of(request)
        return self._rank(request), order.turn(state.wait, work_s), state.attempt.place

    def _key_of(self, chunk: Chunk) -> Key:
        """A prefix that others wait for is as urgent as they are."""
        key, hit = (
            self._key(chunk.request, self._price.of(chunk.start, chunk.left)),
            chunk.attempt.hit,
        )
        return min(key, hit.awaited_by) if chunk.start < hit.awaited_until else key

    def _prompts_in_hand(self, batch: PrefillBatch) -> list[tuple[Position, Request]]:
        prompts = [(self.position(chunk.request), chunk.request) for chunk in batch.unfinished]
        if not (self._last_step and self._last_step.blocked):  # larger steps make no room
            seats = batch.free_sequences - batch.num_admitted
            waiting = self.queue.lanes[MAIN][: min(MOST_LOOKED_AT, seats)]
            prompts += [(self.queue.position_of(request), request) for _, request in waiting]
        return prompts

    def _tokens_in_hand(self, batch: PrefillBatch) -> int:
        return sum([stretch_left(request)[1] for _, request in self._prompts_in_hand(batch)])

    def _urgency(self, batch: PrefillBatch) -> float:
        """The largest share of a prompt's time that the work up to and with its own takes."""
        urgency = work_s = 0.0
        for position, request in sorted(self._prompts_in_hand(batch)):
            if position.work:
                work_s += position.work
                urgency = max(urgency, work_s / max(self._time_left_s(request, work_s), work_s))
        return urgency

    def _time_left_s(self, request: Request, work_s: float) -> float:
        """`work_s` is what must be done before the prompt ends."""
        return order.half_way(state_of(request).wait) - self.now

    def _next(
        self, batch: PrefillBatch, admission: Admission, pending: dict[Chunk, Key]
    ) -> Chunk | None:
        """The best of the running prefills and the waiting requests."""
        while True:
            rival, waiters = min(pending.values(), default=None), admission.new_prefix_waiters
            if admitted := self._admit_next(batch, admission, rival):
                return admitted
            if not pending:
                return None
            if admission.new_prefix_waiters == waiters:
                break
            pending.update({chunk: self._key_of(chunk) for chunk in pending})
        best = min(pending, key=pending.__getitem__)
        del pending[best]
        return best

    def _admit_next(
        self, batch: PrefillBatch, admission: Admission, before: Key | None
    ) -> Chunk | None:
        return admission.admit_next((0, 0, ANY_LENGTH), before)

    def _size(self, chunk: Chunk, batch: PrefillBatch, work: Work, limits: dict[Any, Limit]) -> int:
        waiters = self._waiters(chunk, batch)
        if (limit := limits.get(kind := (waiters.decodes > 0, waiters.target_s))) is None:
            limit = limits[kind] = self._limit(chunk, batch, waiters)
        size = size_chunk(self._model, chunk, batch.budget, work, limit)
        if size:
            batch.target_s, batch.growth = waiters.target_s, limit.growth or batch.growth
        return size

    def _waiters(self, chunk: Chunk, batch: PrefillBatch) -> Waiters:
        # A prompt that ends in this step awaits its first token as a decode does its next.
        decodes = batch.decodes.requests + len(batch.starting)
        prompts = batch.num_prompts(len(self.queue.lanes[MAIN]) + batch.num_admitted)
        target_s, urgency = self._target_s, partial(self._urgency, batch)
        in_hand = partial(self._tokens_in_hand, batch)
        return Waiters(decodes, max(1, prompts), target_s, target_s < math.inf, urgency, in_hand)

    def _limit(self, chunk: Chunk, batch: PrefillBatch, waiters: Waiters) -> Limit:
        budget = max(1, batch.budget_offered)
        limit = step_limit(self._model, batch.decodes, chunk.start, chunk.block, budget, waiters)
        steps = sum([self.steps_to_finish(c, budget) for c in batch.unfinished])
        # Until the prefills end, and then for as long again, if this one's answer lasts.
        if batch.room.runs_out_within(steps + min(steps, chunk.request.max_tokens)):
            return Limit(math.inf, Growth.KV_ROOM)
        return limit

    def _ends_the_step(self, chunk: Chunk, batch: PrefillBatch) -> bool:
        """Whether the chunk was cut for time, and not for the lack of a whole block."""
        size = chunk.num_new_tokens
        most = chunk.round_down(size + batch.budget)
        if is_cut := most > size and bool(size or most >= least_size(chunk)):
            batch.shortage = Reason.TARGET
        return is_cut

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
