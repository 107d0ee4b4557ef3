"""What the guard calls. It only takes notes; the writer's thread does the rest."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..log import logger
from .header import describe, knobs_in_force, secret
from .notes import Notes
from .writer import Writer

LOST_RECORDS = "lost_trace_records"
# Steps are sampled in runs: under async scheduling one step's time may fall to its neighbour.
_STEPS_PER_RUN = 32
_RUN_INTERVAL_S = 10.0
# Runs that were not taken are saved up, so that a short recording has every step.
_SAVED_UP_S = 64 * _RUN_INTERVAL_S
_MOST_IN_FLIGHT = 64


def build_recorder(scheduler: Any, on_failure: Callable[[Exception], None]) -> "Recorder | None":
    if not scheduler.scheduler_config.record_trace:
        return None
    folder = Path(scheduler.scheduler_config.record_trace).absolute()
    hash_block_size = scheduler.kv_cache_manager.block_pool.hash_block_size
    writer = Writer(folder, describe(scheduler, hash_block_size), secret(), logger)
    recorder = Recorder(scheduler, hash_block_size, writer)
    weakref.finalize(recorder, writer.stop)
    writer.start(on_failure)
    logger.info("vllm-prefill: recording the traffic's shape in %s", folder)
    return recorder


class Recorder:
    def __init__(self, scheduler: Any, hash_block_size: int, writer: Writer) -> None:
        self.writer = writer
        self.clock: Callable[[], float] = time.monotonic
        self._scheduler = scheduler
        self._requests = scheduler.requests
        self._decode_tokens = 1 + scheduler.num_spec_tokens
        self._block_tokens = hash_block_size
        self._notes: dict[str, Notes] = {}
        self._prefilling: list[Notes] = []
        self._next_run = float("-inf")
        self._steps_wanted = 0
        self._in_flight: deque[tuple[object, float, list[Any]]] = deque(maxlen=_MOST_IN_FLIGHT)
        self._steps: list[list[Any]] = []
        self._last_done = float("-inf")
        self._reported_lost = 0

    def arrived(self, request: Any) -> None:
        now = self.clock()
        # The API server stamps a request by the wall clock, before it tokenizes.
        arrived = now - max(0.0, time.time() - request.arrival_time)
        self._notes[request.request_id] = Notes(request, arrived, now)

    def scheduled(self, output: Any) -> None:
        now = self.clock()
        for new in output.scheduled_new_reqs:
            notes = self._notes.get(new.req_id)
            if notes and notes.scheduled is None:
                notes.scheduled, notes.cached_tokens = now, new.num_computed_tokens
                self._prefilling.append(notes)
        if (self._steps_wanted or now >= self._next_run) and output.num_scheduled_tokens:
            self._sample(output, now)

    def step_done(self, output: Any) -> None:
        now = self.clock()
        if self._prefilling:
            waiting, self._prefilling = self._prefilling, []
            for notes in waiting:
                if notes.request is None:
                    continue
                if notes.request.num_output_tokens:
                    notes.first_token = now
                else:
                    self._prefilling.append(notes)
        if self._in_flight:
            self._time_step(output, now)
        self._last_done = now

    def finished(self, request: Any, refused: bool = False) -> None:
        if notes := self._notes.pop(request.request_id, None):
            notes.end(self.clock(), self._block_tokens, refused=refused)
            self.writer.put(notes.as_record)

    def refused(self, request: Any) -> None:
        """For a request that overload keeps from being added."""
        self.arrived(request)
        self.finished(request, refused=True)

    def knobs_changed(self) -> None:
        """What follows goes to a new file, whose header has the new knobs."""
        self._end_run()
        budget = {"max_num_batched_tokens": self._scheduler.max_num_scheduled_tokens}
        self.writer.change_header(knobs=knobs_in_force(self._scheduler) | budget)

    def take_metrics(self) -> dict[str, float]:
        before, self._reported_lost = self._reported_lost, self.writer.lost
        return {LOST_RECORDS: self._reported_lost - before}

    def close(self) -> None:
        self._end_run()
        self.writer.close()

    def _sample(self, output: Any, now: float) -> None:
        if not self._steps_wanted:
            self._steps_wanted = _STEPS_PER_RUN
            self._next_run = max(self._next_run, now - _SAVED_UP_S) + _RUN_INTERVAL_S
        self._steps_wanted -= 1
        decodes, chunks = [], []
        for request_id, tokens in output.num_scheduled_tokens.items():
            context = self._requests[request_id].num_computed_tokens - tokens
            if tokens <= self._decode_tokens:
                decodes.append(context)
            else:
                chunks.append((tokens, context))
        shape = [len(decodes), sum(decodes), max(decodes, default=0), chunks]
        self._in_flight.append((output, now, shape))

    def _time_step(self, output: Any, now: float) -> None:
        if not any(step is output for step, _, _ in self._in_flight):
            return
        while (entry := self._in_flight.popleft())[0] is not output:
            pass  # Its output never came.
        _, scheduled, shape = entry
        # A queued step began when the last one ended; after an idle gap, when scheduled.
        self._steps.append([int((now - max(scheduled, self._last_done)) * 1e6), *shape])
        goes_on = self._requests and (self._steps_wanted or self._in_flight)
        if not goes_on or len(self._steps) >= _STEPS_PER_RUN:
            self._end_run()

    def _end_run(self) -> None:
        if self._steps:
            self.writer.put({"steps": self._steps}.copy)
            self._steps = []
