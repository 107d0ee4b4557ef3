"""Plays a trace through vLLM's scheduler. Call `activate` before importing this."""

from collections import deque
from collections.abc import Callable
from math import ceil
from typing import Any

from patcher.engine.core import Batch, Engine, build_config
from patcher.results.record import RequestResult
from patcher.sim.hashes import block_hasher
from patcher.sim.job import Chunk, Job, Run, StepRecord

# With nothing in flight and nothing new, a scheduler that is idle this long will stay so.
_STALLED_STEPS = 64
_PROGRESS_STEPS = 256


class Simulation:
    def __init__(self, job: Job) -> None:
        self._job = job
        machine = job.machine
        arguments: dict[str, Any] = {"max_num_batched_tokens": machine.default_budget}
        arguments |= job.arguments
        budget = arguments["max_num_batched_tokens"]
        arguments.setdefault("max_num_seqs", min(machine.default_sequences, budget))
        self._engine = Engine(machine.shape, build_config(machine.shape, **arguments))
        self._scheduler = self._engine.scheduler
        self._policy = getattr(self._scheduler, "prefill_policy", None)
        self._now = 0.0
        if self._policy and self._policy.timer:
            self._policy.timer.clock = lambda: self._now
        self._ends: deque[float] = deque()  # of the steps in flight
        self._arrivals = deque(enumerate(job.trace.requests))
        self._live: dict[str, tuple[Any, RequestResult]] = {}
        self._run = Run([], self._scheduler.scheduler_config.max_num_batched_tokens)

    def run(self, progress: Callable[[int], None]) -> Run:
        """Follows vLLM's engine loop, which plans a step while the one before it runs."""
        engine, run = self._engine, self._run
        idle_steps = 0
        while (self._arrivals or self._live) and not self._has_recorded_enough():
            if not self._live and not engine.in_flight:
                self._now = max(self._now, self._arrivals[0][1].arrival_s)
            self._admit_arrivals()
            batch = self._schedule()
            if not batch.tokens or len(engine.in_flight) >= engine.max_in_flight:
                self._finish_oldest()
            idle_steps = 0 if batch.tokens or not self._live else idle_steps + 1
            if idle_steps > _STALLED_STEPS:
                self._fail_the_rest()
                break
            if not batch.tokens and not self._live:
                while engine.in_flight:
                    self._finish_oldest()
            if run.steps % _PROGRESS_STEPS == 0:
                progress(len(run.results) - len(self._live))
        return run

    def _admit_arrivals(self) -> None:
        trace, shape = self._job.trace, self._job.machine.shape
        while self._arrivals and self._arrivals[0][1].arrival_s <= self._now:
            number, request = self._arrivals.popleft()
            result = RequestResult(request.id, request.arrival_s, request.prompt_tokens)
            result.alone_s = self._job.machine.cost.step_seconds([request.prompt_tokens], [0])
            self._run.results.append(result)
            output_tokens = max(1, request.output_tokens)
            if request.prompt_tokens + output_tokens > shape.max_model_len:
                result.error = f"longer than the model's {shape.max_model_len:,} tokens"
                continue
            live = self._engine.add(
                request.id,
                [0] * max(1, request.prompt_tokens),  # the scheduler sees only their hashes
                output_tokens,
                arrival_time=request.arrival_s + number * 1e-9,
                priority=request.priority,
                block_hasher=block_hasher(trace.prefixes, request, number, shape.block_size),
            )
            self._live[request.id] = (live, result)

    def _schedule(self) -> Batch:
        batch = self._engine.schedule()
        start = max(self._now, self._ends[-1]) if self._ends else self._now
        if not batch.tokens:
            self._ends.append(start)
            return batch
        duration = self._job.machine.cost.step_seconds(batch.tokens.values(), batch.context)
        self._ends.append(start + duration)
        self._run.steps += 1
        for new in batch.output.scheduled_new_reqs:
            result = self._live[new.req_id][1]
            if result.scheduled_s is None:
                result.scheduled_s, result.cached_tokens = start, new.num_computed_tokens
        if self._job.window and self._now >= self._job.window.start_s:
            self._record_step(batch, duration)
        if self._job.decode_block_size:
            self._count_decodes(batch, self._job.decode_block_size)
        return batch

    def _finish_oldest(self) -> None:
        now = self._now = max(self._now, self._ends.popleft())
        for output in self._engine.finish_oldest():
            live, result = self._live[output.request_id]
            if output.new_token_ids:
                result.add_tokens(now, len(output.new_token_ids))
            if output.finish_reason is not None:
                result.preemptions = live.num_preemptions
                del self._live[output.request_id]

    def _fail_the_rest(self) -> None:
        error = "the scheduler stalled"
        for _, result in self._live.values():
            result.error = error
        for _, request in self._arrivals:
            result = RequestResult(
                request.id, request.arrival_s, request.prompt_tokens, error=error
            )
            self._run.results.append(result)

    def _has_recorded_enough(self) -> bool:
        window = self._job.window
        return window is not None and len(self._run.step_records) >= window.count

    def _record_step(self, batch: Batch, duration: float) -> None:
        """Steps in which every request simply decodes are left out."""
        chunks = [
            Chunk(name, tokens, context, self._live[name][1].prompt_tokens)
            for (name, tokens), context in zip(batch.tokens.items(), batch.context, strict=True)
            if not self._is_decode(name, tokens, context)
        ]
        reasons = self._policy.explain() if self._policy else {}
        passed_over = {
            name: str(reasons[name]) if name in reasons else None
            for name, (live, _) in self._live.items()
            if name not in batch.tokens and (live.is_prefill_chunk or not live.num_computed_tokens)
        }
        if chunks or passed_over:
            decodes = len(batch.tokens) - len(chunks)
            record = StepRecord(self._run.steps, self._now, duration, decodes, chunks, passed_over)
            self._run.step_records.append(record)

    def _count_decodes(self, batch: Batch, block_size: int) -> None:
        blocks = [
            ceil((context + 1) / block_size)
            for (name, tokens), context in zip(batch.tokens.items(), batch.context, strict=True)
            if self._is_decode(name, tokens, context)
        ]
        if blocks:
            self._run.decode_batches[len(blocks), sum(blocks)] += 1

    def _is_decode(self, name: str, tokens: int, context: int) -> bool:
        return tokens == 1 and context >= self._live[name][1].prompt_tokens
