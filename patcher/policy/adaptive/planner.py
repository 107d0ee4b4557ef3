"""The `adaptive` policy: least work first, in steps sized to a target time."""

import math
from collections.abc import Collection, Sequence
from logging import Logger
from typing import Any

from ..step.admission import ANY_LENGTH, Admission
from ..step.batch import PrefillBatch
from ..bound import Bound
from ..vllm_view.chunk import Chunk
from ..features.shares import Classes, has_room_for_flex, tightest_target_s
from ..vllm_view.release import Release, Request, Scheduler
from ..config import Config
from ..vllm_view.decodes import measure_decodes
from ..first_come import FirstComeQueue
from ..features.holding import FLEX, HELD, MAIN, Lineup
from .order import has_flex_rank, is_overdue
from ..features.shedding import Overload
from ..pacing import Pacing
from ..step.planner import Planner
from ..step.queue import Position, WaitingQueue
from ..step.reasons import Growth, Reason
from .size import encoder_tokens, least_size, size_chunk
from ..standstill import Standstill
from ..vllm_view.state import Asked, Key, state_of
from ..step.stats import StepRecord
from .step_time import StepTimeModel, Work
from ..features.targets import is_flex, rank
from .timer import StepTimer

# Steps without prefills are most steps, and say little that is new.
_TIME_DECODES_EVERY = 8


class Adaptive(Planner):
    num_lanes = 3
    lets_smaller_pass = True

    def __init__(
        self, scheduler: Scheduler, release: Release, config: Config, logger: Logger
    ) -> None:
        self.config = config
        self._scheduler = scheduler
        # In a pipeline, a request's tokens are as many steps apart as there are stages.
        self._stages: int = scheduler.vllm_config.parallel_config.pipeline_parallel_size
        self._model = StepTimeModel(self._target_s)
        self._timer = StepTimer(self._model, self._stages)
        self._bound = Bound(FirstComeQueue(release.hash_size))
        self._lineup = Lineup(scheduler, release, self._model, self._bound)
        self._pacing = Pacing(self._model, self._bound, logger)
        self._overload = Overload(scheduler, release, self._model, self._lineup, self._pacing)
        self._classes = Classes(scheduler, release, self._model, self._stages)
        self._standstill = Standstill(scheduler, release)
        # Until a request differs from the usual, no step has to look at each one.
        self._has_classes = False
        self._decodes_alone: Work | None = None
        self._last_step: StepRecord | None = None
        self._last_output = 0.0

    @property
    def _target_s(self) -> float:
        return self.config.target_itl_ms / 1000 / self._stages

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        is_unusual = state_of(request).asked != Asked() or rank(request, self.config)[1] != 0
        self._has_classes |= is_unusual
        # A turn can arrive before any step has reported the end of the one before it.
        self._lineup.note_finished(self._scheduler.finished_req_ids, self._last_output)
        self._lineup.add(request, is_new, self.config, now)

    def position(self, request: Request) -> Position:
        return self._lineup.position(request, self.config)

    def before_step(
        self, queue: WaitingQueue, now: float
    ) -> tuple[Collection[Request], list[Request]]:
        if queue.lanes[HELD]:
            self._lineup.release_held(queue, self.config, now)
        if not self._has_classes:
            return (), []
        state = (queue, self._last_step, self.config)
        return self._classes.to_pause(*state), self._classes.to_preempt(*state)

    def on_decodes_alone(self, paused: Collection[Request]) -> None:
        if self._scheduler.current_step % _TIME_DECODES_EVERY == 0:
            self._decodes_alone = Work(measure_decodes(self._scheduler, paused))

    def steps_to_finish(self, chunk: Chunk, budget: int) -> float:
        if is_overdue(chunk.request):
            return super().steps_to_finish(chunk, budget)
        return self._pacing.steps_for(self._model.work(chunk.start, chunk.left), self._target_s)

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        return self._classes.blocks_to_leave(request, batch)

    def plan(self, batch: PrefillBatch, admission: Admission, now: float) -> None:
        queue, last = admission.queue, self._last_step
        was_blocked = bool(last and not _was_cut(last) and any(map(is_overdue, last.blocked)))
        self._lineup.age(queue, batch.running, was_blocked, self.config, now)
        if self.config.target_ttft_ms or self._has_classes:
            self._lineup.mark_late(queue, batch.chunks, self.config, now)
        batch.lane_reasons |= {HELD: Reason.COLD_WAIT, FLEX: Reason.FLEX}
        if not self._standstill.lasts(batch, queue):
            self._fill(batch, admission)
            self._standstill.note(batch, queue)

    def on_scheduled(self, output: Any, step: StepRecord | None, now: float) -> None:
        if finished := output.finished_req_ids:
            self._lineup.note_finished(finished, self._last_output)
            self._overload.note_finished(finished, now)
        work, self._decodes_alone, self._last_step = self._decodes_alone, None, step
        if step:
            chunks = [chunk[1:] for chunk in step.chunks]
            work = Work.of(step.decodes, chunks, self._encoder_tokens(output))
            self._account(step, work)
        if tokens := output.total_num_scheduled_tokens:
            self._bound.stock.closed_loop.note_decodes(step.decodes.tokens if step else tokens)
            target_s = step.target_s if step and step.target_s else self._target_s
            self._timer.start(output, work, target_s, now)

    def on_output(self, output: object, now: float) -> None:
        self._last_output = now
        self._timer.finish(output, now)

    def refusal(self, request: Request, queue: WaitingQueue, now: float) -> float | None:
        return self._overload.refusal(request, queue, self.config, self._target_s, now)

    def counters(self) -> dict[str, float]:
        grown = self._pacing.grown_steps
        return self._timer.totals | {f"grown_steps/{why}": grown[why] for why in grown}

    def gauges(self, partial: Sequence[Request], queue: WaitingQueue) -> dict[str, float]:
        work = self._backlog(queue.work, partial) if partial or queue else 0.0
        pace = self._pacing.last_pace or self._model.seconds_per_work
        return {"backlog_seconds": work * pace, "held_requests": len(queue.lanes[HELD])}

    def _fill(self, batch: PrefillBatch, admission: Admission) -> None:
        queue, work = admission.queue, Work.of(batch.decodes, batch.taken)
        pending = {c: self._key(c) for c in batch.chunks if not batch.is_backing_off(c)}
        while batch.budget and (chunk := self._next(batch, admission, pending)):
            size = self._size(chunk, batch, queue, work)
            if not size and not work.prefill_tokens and chunk.next_size() > batch.budget:
                # Only the decodes draining can make room, so admit no more of them.
                batch.closed = Reason.ALIGNMENT
                continue
            batch.resize(chunk, size)
            if size:
                work = work.with_chunk(chunk.start, size, encoder_tokens(chunk, size))
            if size < chunk.usable and not (is_flex(chunk.request) and queue.lanes[MAIN]):
                most = chunk.round_down(size + batch.budget)
                if most > size and (size or most >= least_size(chunk)):
                    batch.shortage = Reason.FLEX if is_flex(chunk.request) else Reason.TARGET
                break
        if not work.prefill_tokens:
            for chunk in sorted(filter(batch.is_backing_off, batch.chunks), key=self._key)[:1]:
                batch.resize(chunk, self._size(chunk, batch, queue, work))

    def _key(self, chunk: Chunk) -> Key:
        return self._lineup.key_of_running(chunk, self.config)

    def _next(
        self, batch: PrefillBatch, admission: Admission, pending: dict[Chunk, Key]
    ) -> Chunk | None:
        """The best of the running prefills and the waiting requests."""
        while True:
            rival, waiters = min(pending.values(), default=None), admission.new_prefix_waiters
            if admitted := _admit_next(batch, admission, rival):
                return admitted
            if not pending:
                return None
            if admission.new_prefix_waiters == waiters:
                break
            pending.update({chunk: self._key(chunk) for chunk in pending})
        best = min(pending, key=pending.__getitem__)
        del pending[best]
        return best

    def _size(self, chunk: Chunk, batch: PrefillBatch, queue: WaitingQueue, work: Work) -> int:
        # A step's limit depends on the chunk in hand, but not on those before it.
        least = Work(batch.decodes).with_chunk(chunk.start, least_size(chunk))
        target_s = self._target_beside(chunk, batch)
        # Flex work that others wait for has their urgency, and so their steps.
        if is_flex(chunk.request) and has_flex_rank(self._key(chunk)):
            if any(c.num_new_tokens and not is_flex(c.request) for c in batch.chunks):
                return 0
            limit = self._pacing.flex_limit(least, target_s, self._target_s)
        elif target_s == math.inf:
            limit = self._pacing.idle_limit(
                least, chunk.start, batch.budget_offered, self._target_s
            )
        else:
            batch.target_s = target_s
            prompts = batch.num_prompts(len(queue.lanes[MAIN]))
            hurry = self._hurry(chunk, batch, queue)
            limit = self._pacing.limit(least, chunk.start, target_s, prompts, hurry)
        size = size_chunk(self._model, chunk, batch.budget, work, limit)
        if size and limit.growth:
            batch.growth = limit.growth
        return size

    def _target_beside(self, chunk: Chunk, batch: PrefillBatch) -> float:
        """Infinite if the chunk keeps nobody waiting for a token."""
        # A prompt that ends in this step awaits its first token as a decode does its next.
        starting = [c.request for c in batch.finished if c.request.max_tokens > 1]
        if not self._has_classes:
            return self._target_s if batch.decodes.requests or starting else math.inf
        decoding = [r for r in self._scheduler.running if not r.is_prefill_chunk]
        return tightest_target_s(decoding + starting, chunk.request, self.config) / self._stages

    def _hurry(self, chunk: Chunk, batch: PrefillBatch, queue: WaitingQueue) -> Growth | None:
        if self._lineup.must_hurry(chunk, batch.unfinished, queue):
            return Growth.WAIT
        model, request = self._model, chunk.request
        steps = self._pacing.steps_for(model.work(chunk.start, chunk.left), self._target_s)
        if steps <= 1:
            return None
        # Until the prefills end, and then for as long as this one took, if its answer lasts.
        answer = min(request.max_tokens, steps * request.num_tokens / chunk.left)
        work = sum([model.work(c.start, c.left) for c in batch.unfinished])
        if batch.room.runs_out_within(self._pacing.steps_for(work, self._target_s) + answer):
            return Growth.KV_ROOM
        return None

    def _backlog(self, queued_work: float, partial: Sequence[Request]) -> float:
        running = [self._lineup.work_left(request) for request in partial if not is_flex(request)]
        return max(0.0, queued_work) + sum(running)

    def _account(self, step: StepRecord, work: Work) -> None:
        model, bound = self._model, self._bound
        bound.stock.note_own_backlog(self._backlog(step.queued_work, step.partial))
        if not (step.blocked or step.growth or _was_cut(step)):
            return
        seconds = model.predict(work)
        if _was_cut(step):
            done = sum([model.work(start, tokens) for _, start, tokens in step.chunks])
            self._pacing.note_cut(work, done, seconds, step.num_prompts, step.growth)
        elif step.blocked:
            bound.note_shared_wait(step.num_prompts * seconds)
        if step.growth and seconds > step.target_s:
            self._pacing.note_growth(step.growth, step.decodes, seconds, step.target_s)

    def _encoder_tokens(self, output: Any) -> int:
        requests = self._scheduler.requests
        return sum(
            requests[request_id].mm_features[index].mm_position.length
            for request_id, indices in output.scheduled_encoder_inputs.items()
            for index in indices
        )


def _admit_next(batch: PrefillBatch, admission: Admission, before: Key | None) -> Chunk | None:
    """Whether flex work may start is known only once the others have been tried."""
    if admitted := admission.admit_next((0, 0, ANY_LENGTH), before):
        return admitted
    if admission.queue.lanes[FLEX] and has_room_for_flex(batch):
        return admission.admit_next((0, ANY_LENGTH, ANY_LENGTH), before)
    return None


def _was_cut(step: StepRecord) -> bool:
    return step.shortage is Reason.TARGET and bool(step.chunks)
