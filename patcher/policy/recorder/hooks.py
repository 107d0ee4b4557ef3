"""What the guard calls. It only takes notes; the writer's thread does the rest."""

import weakref
from collections import Counter
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from ..log import logger
from ..timeline import TimedStep, Timeline
from ..values import weights_by_name
from .header import describe, secret
from .layout import gap_bin
from .notes import Record, request_record
from .writer import Writer

LOST_RECORDS = "lost_trace_records"
# Steps are sampled in runs: under async scheduling one step's time may fall to its neighbour.
_STEPS_PER_RUN = 32
# One run in this time keeps a day's steps to a few megabytes.
_RUN_INTERVAL_S = 10.0
# Runs that were not taken are saved up, so that a short recording has every step.
_SAVED_UP_S = 64 * _RUN_INTERVAL_S


def build_recorder(
    scheduler: Any,
    knobs: dict[str, object],
    on_failure: Callable[[Exception], None],
) -> "Recorder":
    folder = Path(scheduler.scheduler_config.record_trace).absolute()
    writer = Writer(folder, describe(scheduler, knobs), secret(), logger)
    recorder = Recorder(scheduler, writer)
    weakref.finalize(recorder, writer.stop)
    writer.start(on_failure)
    logger.info("vllm-prefill: recording the traffic's shape in %s", folder)
    return recorder


class Recorder:
    def __init__(self, scheduler: Any, writer: Writer) -> None:
        self.writer = writer
        # While a trial wants them: the gaps between tokens, by `gap_bin`.
        self.gaps: Counter[int] | None = None
        self._scheduler = scheduler
        self._requests = scheduler.requests
        self._decode_tokens = 1 + scheduler.num_spec_tokens
        self._block_tokens = scheduler.kv_cache_manager.block_pool.hash_block_size
        self._tenants = self._named_tenants()
        self._next_run = float("-inf")
        self._steps_wanted = 0
        self._steps: list[list[Any]] = []
        self._reported_lost = 0

    def scheduled(self, step: TimedStep) -> None:
        tokens, now = step.output.num_scheduled_tokens, step.scheduled
        shape = self._sample(tokens, now) if self._steps_wanted or now >= self._next_run else None
        sizes = () if self.gaps is None else tokens.values()
        step.notes[self] = shape, sum(map(self._decode_tokens.__ge__, sizes))

    def step_done(self, step: TimedStep) -> None:
        shape, decodes = step.notes.get(self, (None, 0))
        if decodes and self.gaps is not None:
            # With the time to schedule the step, but not an idle gap before a one-token prompt.
            self.gaps[gap_bin(min(step.ended - step.previous_ended, 2 * step.seconds))] += decodes
        if shape:
            self._steps.append([int(step.seconds * 1e6), *shape])
        if not (shape and self._requests) or len(self._steps) >= _STEPS_PER_RUN:
            self._end_run()

    def finished(self, timeline: Timeline, now: float) -> None:
        self.note(
            request_record(timeline, now, self._block_tokens, self._tenants, self.writer.engine)
        )

    def stop_sampling_steps(self) -> None:
        self._next_run = float("inf")

    def note(self, record: Record) -> None:
        self.writer.put(record)

    def knobs_changed(self, knobs: dict[str, object]) -> None:
        """What follows goes to a new file, whose header has the new knobs."""
        self._end_run()
        self.writer.change_header(knobs=knobs)
        # A policy without tenants drops their knobs, but the front end goes on naming them.
        if (named := self._named_tenants()) is not None:
            self._tenants = named

    def take_metrics(self) -> dict[str, float]:
        before, self._reported_lost = self._reported_lost, self.writer.lost
        return {LOST_RECORDS: self._reported_lost - before}

    def close(self) -> None:
        self._end_run()
        self.writer.close()

    def _named_tenants(self) -> Container[str] | None:
        knobs = self._scheduler.scheduler_config
        if not knobs.tenant_header:
            return None
        return weights_by_name(knobs.tenant_weights) if knobs.tenant_weights else ()

    def _sample(self, scheduled: dict[str, int], now: float) -> list[Any]:
        if not self._steps_wanted:
            self._steps_wanted = _STEPS_PER_RUN
            self._next_run = max(self._next_run, now - _SAVED_UP_S) + _RUN_INTERVAL_S
        self._steps_wanted -= 1
        decodes, chunks, drafts = [], [], 0
        for request_id, tokens in scheduled.items():
            context = self._requests[request_id].num_computed_tokens - tokens
            if tokens <= self._decode_tokens:
                decodes.append(context)
                drafts += tokens - 1
            else:
                chunks.append((tokens, context))
        return [len(decodes), sum(decodes), max(decodes, default=0), chunks, drafts]

    def _end_run(self) -> None:
        if self._steps:
            self.note({"steps": self._steps})
            self._steps = []
