"""One modelled vLLM server. Call `activate` before importing this."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

from patcher.lab.engine import shortcuts
from patcher.lab.engine.core import (
    ONE_TOKEN,
    Batch,
    Engine,
    build_config,
    graph_arguments,
    lock_step_arguments,
)
from patcher.lab.results.record import RequestResult
from patcher.lab.sim.clock import Clock
from patcher.lab.sim.cost import DefaultGraphs
from patcher.lab.sim.front_end import FrontEnd
from patcher.lab.sim.hashes import block_hasher
from patcher.lab.sim.job import Job
from patcher.lab.sim.tally import Live, Tally
from patcher.lab.workload.trace import Request
from patcher.serve.knobs.table import CAPTURE_SIZE

# vLLM polls each millisecond while it holds requests and runs none. Longer pauses, in
# proportion to the wait so far, save most of those steps.
_POLL_S, _POLL_SHARE = 0.001, 0.01
_POLL_DURING_COPY_S = 0.01
_WORTH_COASTING = 2  # steps
_STALLED_S = 86_400

Finished = Callable[[RequestResult, float], None]


class Server:
    """A front end and an engine loop, with one scheduler.

    `advance` does the loop's next piece of work, at `due_s`. So several servers can share one
    time line: whichever is due first goes next.
    """

    def __init__(self, job: Job, tally: Tally, finished: Finished, take_shortcuts: bool) -> None:
        self._job, self._tally, self._finished = job, tally, finished
        machine = job.machine
        self.engines = [_engine(job) for _ in range(job.lock_step_ranks)]
        self._links = [engine.link for engine in self.engines if engine.link]
        self._clock = Clock(machine.cost, machine.effects)
        for engine in self.engines:
            self._clock.attach(engine.scheduler)
        self._front_end = FrontEnd(machine.cost)
        config = self.engines[0].scheduler.scheduler_config
        self._queue_limit: int | None = getattr(config, "max_num_queued_tokens", None)
        self._inbox: deque[tuple[float, Request, RequestResult, int]] = deque()
        self._live: dict[str, Live] = {}
        self._collecting = False
        self._idle_since: float | None = None
        self.due_s = math.inf
        self._may_coast, self._step_s = False, 0.0
        self._steady: Batch | None = None  # The last step, until a request arrives or ends.
        if take_shortcuts and shortcuts.is_plain(self.engines[0]):
            for engine in self.engines:
                shortcuts.skip_bookkeeping_inside_blocks(engine)
                shortcuts.count_hits_by_bisection(engine)
            guard = self.engines[0].guard
            each_step_counts = job.window or job.decode_block_size or (guard and guard.recorder)
            self._may_coast = not each_step_counts and (
                job.rough or not shortcuts.sees_every_step(self.engines[0])
            )

    @property
    def load(self) -> int:
        """The requests that it has received and not finished."""
        return len(self._inbox) + len(self._live)

    @property
    def _queued_tokens(self) -> int:
        """As vLLM's front end counts them: whole prompts, until their first token."""
        results = chain((each[2] for each in self._inbox), (e.result for e in self._live.values()))
        return sum(result.prompt_tokens for result in results if not result.output_tokens)

    def receive(self, request: Request, result: RequestResult, number: int) -> None:
        if self._queue_limit is not None and self._queued_tokens >= self._queue_limit:
            result.refused = True
            self._finished(result, request.arrival_s)
            return
        ready_s = self._front_end.receive(request)
        self._inbox.append((ready_s, request, result, number))
        if self._idle_since is not None:
            self._idle_since = ready_s
        if not self._collecting:
            self.due_s = min(self.due_s, max(self._clock.now, ready_s))

    def advance(self, quiet_until_s: float) -> None:
        """The caller promises that no request will be received before `quiet_until_s`."""
        if self._collecting:
            self._collect()
        elif not (self._steady and self._coast(self._steady, quiet_until_s)):
            self._launch()

    def _coast(self, last: Batch, until_s: float) -> bool:
        """Runs the clock through steps that repeat the last one, without the scheduler."""
        [engine], clock = self.engines, self._clock
        self._steady = None
        most, until_s = shortcuts.steps_like(engine, last), min(until_s, self._next_ready_s())
        if most < _WORTH_COASTING or len(engine.in_flight) > 1:
            return False
        if engine.policy:
            # With no step in flight, a policy takes the gap for idleness and not for a long step.
            if engine.in_flight:
                if self._next_ready_s() > self.due_s:
                    self._steady, self._collecting, self.due_s = last, True, clock.output_due
                return self._collecting
            until_s += engine.max_in_flight * self._step_s  # An arrival finds these launched.
        elif len(engine.in_flight) != engine.max_in_flight - 1:
            return False
        requests = engine.scheduler.requests
        batch = replace(last, context=[requests[name].num_computed_tokens for name in last.tokens])
        delivered_s = list(map(self._front_end.delivery_s, clock.repeat(batch, most, until_s)))
        if delivered_s:
            shortcuts.coast(engine, last, len(delivered_s))
            self._tally.repeat(batch, delivered_s, self._live)
            self.due_s = clock.now
            if engine.policy and len(delivered_s) < most:
                self._steady = last  # The arrival may be another server's.
        return bool(delivered_s)

    def _launch(self) -> None:
        [engine], clock = self.engines, self._clock
        self._take_arrivals()
        batch = engine.schedule()
        self._start_step({engine: batch})
        self._steady = batch if self._may_coast else None
        self._collecting = not batch.tokens or len(engine.in_flight) >= engine.max_in_flight
        self.due_s = clock.output_due if self._collecting else clock.now

    def _collect(self) -> None:
        [engine], clock = self.engines, self._clock
        was_busy = any(batch.tokens or batch.transfers for batch in engine.in_flight)
        self._end_step(self.engines)
        has_requests = self._live or (self._links and engine.scheduler.has_requests())
        if has_requests and was_busy:
            self.due_s = clock.now
        elif has_requests:
            self._poll_later()
        elif engine.in_flight:
            self._collecting, self.due_s = True, clock.output_due
        else:
            self._rest()

    def _take_arrivals(self) -> None:
        now = self._clock.now = self.due_s
        while self._inbox and self._inbox[0][0] <= now:
            self._admit(*self._inbox.popleft()[1:])

    def _start_step(self, batches: dict[Engine, Batch], *besides: Batch) -> None:
        now = self._clock.now
        start, self._step_s = self._clock.launch([*batches.values(), *besides])
        for engine, batch in batches.items():
            if batch.tokens:
                self._idle_since = None
                self._tally.step(engine, batch, self._live, now, start, self._step_s)

    def _end_step(self, engines: Iterable[Engine]) -> None:
        self._clock.collect()
        self._collecting = False
        delivered_s = self._front_end.delivery_s(self._clock.now)
        for engine in engines:
            for output in engine.finish_oldest():
                live = self._live[output.request_id]
                if output.new_token_ids:
                    live.result.add_tokens(delivered_s, len(output.new_token_ids))
                if output.finish_reason is not None:
                    live.result.preemptions = live.request.num_preemptions
                    live.result.refused = not live.result.output_tokens
                    del self._live[output.request_id]
                    self._steady = None
                    self._finished(live.result, delivered_s)

    def _rest(self) -> None:
        self._idle_since = None
        self.due_s = max(self._clock.now, self._next_ready_s())

    def _poll_later(self) -> None:
        """A scheduler that stays idle for a day is not polled again, and its requests fail."""
        now = self._clock.now
        if self._idle_since is None:
            self._idle_since = now
        idle_s = now - self._idle_since
        pause_s = max(_POLL_S, _POLL_SHARE * idle_s) if idle_s < _STALLED_S else math.inf
        copied_s = min((link.next_end_s for link in self._links), default=math.inf)
        if copied_s < math.inf:
            pause_s = min(copied_s - now + 1e-9, _POLL_DURING_COPY_S)
        self.due_s = max(now, min(now + pause_s, self._next_ready_s()))

    def _next_ready_s(self) -> float:
        return self._inbox[0][0] if self._inbox else math.inf

    def _choose_engine(self) -> Engine:
        return self.engines[0]

    def _admit(self, request: Request, result: RequestResult, number: int) -> None:
        job = self._job
        added = self._choose_engine().add(
            request.id,
            ONE_TOKEN * max(1, request.prompt_tokens),  # the scheduler sees only their hashes
            max(1, request.output_tokens),
            arrival_time=request.arrival_s + number * 1e-9,
            priority=request.priority,
            extra_args=_extra_args(request),
            prompt_logprobs=0 if request.prompt_logprobs else None,
            block_hasher=block_hasher(
                job.trace.prefixes, request, number, job.machine.shape.block_size
            ),
        )
        self._live[request.id] = Live(request, added, result, job.machine.shape.draft_tokens)


def _extra_args(request: Request) -> dict[str, object] | None:
    """What a client would put in `vllm_xargs`."""
    names = ("service_tier", "target_ttft_ms", "target_itl_ms", "tenant")
    return {name: value for name in names if (value := getattr(request, name))} or None


def _graph_arguments(job: Job) -> dict[str, Any]:
    """Graphs matter only to a machine whose launch time is known."""
    machine = job.machine
    if not machine.cost.launch_ms or machine.default_graphs is DefaultGraphs.NONE:
        return {}
    is_coarse = machine.default_graphs is DefaultGraphs.COARSE_GRID
    return graph_arguments(coarse=is_coarse and CAPTURE_SIZE.argument not in job.arguments)


def _engine(job: Job) -> Engine:
    machine = job.machine
    arguments: dict[str, Any] = {"max_num_batched_tokens": machine.default_budget}
    arguments |= _graph_arguments(job) | lock_step_arguments(job.lock_step_ranks)
    arguments |= job.arguments
    budget = arguments["max_num_batched_tokens"]
    fitting = max(1, budget // (1 + machine.shape.draft_tokens))
    arguments.setdefault("max_num_seqs", min(machine.default_sequences, fitting))
    return Engine(
        machine.shape,
        build_config(machine.shape, **arguments),
        kv_bytes_per_token=machine.kv_bytes_per_token,
        host_link_gb_per_s=machine.host_link_gb_per_s,
    )
