"""Plays a trace through vLLM's scheduler. Call `activate` before importing this."""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from logging.handlers import BufferingHandler
from operator import attrgetter

from patcher.lab.results.record import RequestResult
from patcher.lab.results.targets import targets_of
from patcher.lab.sim.job import Job, Run
from patcher.lab.sim.lock_step import LockStepServer
from patcher.lab.sim.routing import ROUTINGS
from patcher.lab.sim.server import Server
from patcher.lab.sim.tally import Tally
from patcher.lab.workload import Request, Sender
from patcher.policy.log import logger

_PROGRESS_REQUESTS = 8
_MOST_WARNINGS = 1000


class Simulation:
    def __init__(self, job: Job, shortcuts: bool = True) -> None:
        """Without `shortcuts` the results are the same, and take longer."""
        self._job = job
        self._run = Run([], 0, routed=[0] * job.replicas)
        tally = self._tally = Tally(job, self._run)
        with _policy_warnings(self._run.warnings):
            kind = LockStepServer if job.lock_step_ranks > 1 else Server
            self._servers = [kind(job, tally, self._finish, shortcuts) for _ in range(job.replicas)]
        self.engines = [engine for server in self._servers for engine in server.engines]
        self._run.budget = self.engines[0].scheduler.scheduler_config.max_num_batched_tokens
        self._sender = Sender(job.trace)
        self._route = ROUTINGS[job.routing](job.trace.prefixes)
        self._missed = 0
        self._turns = Counter(request.session for request in job.trace.requests)
        self._open: dict[str, RequestResult] = {}
        self._progress: Callable[[int], None] = lambda finished: None

    def run(self, progress: Callable[[int], None] | None = None) -> Run:
        """`progress` is called now and then with the number of requests that have finished."""
        self._progress = progress or self._progress
        with _policy_warnings(self._run.warnings):
            self._play()
        for engine in self.engines:
            if engine.policy:
                self._run.policy_metrics.update(engine.policy.take_metrics())
        return self._run

    def _play(self) -> None:
        """Does whatever is due first: a client's request, or a server's next piece of work."""
        servers, sender, run = self._servers, self._sender, self._run
        limit_s = self._job.trace.time_limit_s or math.inf
        # In a closed loop, a request that ends on one server may start one on another.
        foreseeable = len(servers) == 1 or not self._job.trace.is_closed_loop
        due = attrgetter("due_s")
        while not sender.done and not self._has_filled_the_window():
            server = min(servers, key=due)
            next_s = math.inf if sender.next_s is None else sender.next_s
            now_s = min(server.due_s, next_s)
            if now_s >= limit_s or run.gave_up:
                self._end_early(min(now_s, limit_s))
                return
            if now_s == next_s:
                for request in sender.take(now_s):
                    self._send(request)
            else:
                server.advance(min(next_s, limit_s) if foreseeable else now_s)

    def _has_filled_the_window(self) -> bool:
        """And gone on to the first token of the request that it follows."""
        if not (window := self._job.window) or len(self._run.step_records) < window.count:
            return False
        followed = self._open.get(window.request or "")
        return not followed or followed.first_token_s is not None

    def _end_early(self, now_s: float) -> None:
        for result in self._open.values():
            if now_s < math.inf:
                result.cut_off_s = now_s
            else:
                result.error = "the scheduler stalled"

    def _send(self, request: Request) -> None:
        machine, results = self._job.machine, self._run.results
        result = RequestResult.of(request, self._turns[request.session])
        result.alone_s = machine.cost.alone_seconds(request.prompt_tokens)
        results.append(result)
        self._tally.sent(request)
        self._open[request.id] = result
        longest = machine.shape.max_model_len
        if request.prompt_tokens + max(1, request.output_tokens) > longest:
            result.error = f"longer than the model's {longest:,} tokens"
            self._finish(result, request.arrival_s)
        else:
            servers = self._servers
            chosen = self._route(request, [server.load for server in servers]) if servers[1:] else 0
            self._run.routed[chosen] += 1
            servers[chosen].receive(request, result, len(results) - 1)

    def _finish(self, result: RequestResult, now_s: float) -> None:
        del self._open[result.id]
        self._sender.ended(result.id, now_s)
        if self._job.give_up:
            shared, most = self._job.give_up
            targets = targets_of(result, shared)
            self._missed += bool(targets and not targets.is_met(result))
            self._run.gave_up = self._missed >= most
        if (finished := len(self._run.results) - len(self._open)) % _PROGRESS_REQUESTS == 0:
            self._progress(finished)


@contextlib.contextmanager
def _policy_warnings(into: list[str]) -> Iterator[None]:
    handler, level = BufferingHandler(_MOST_WARNINGS), logger.level
    handler.setLevel(logging.WARNING)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        messages = (record.getMessage() for record in handler.buffer)
        into.extend(message for message in messages if message.startswith("vllm-prefill"))
