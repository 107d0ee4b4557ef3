"""What a run notes of each step."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress, pairwise
from math import ceil
from typing import TYPE_CHECKING, Any

from patcher.lab.results.record import RequestResult
from patcher.lab.sim.job import Chunk, Job, Run, StepRecord
from patcher.lab.workload.trace import Request

if TYPE_CHECKING:
    from patcher.lab.engine.core import Batch, Engine


@dataclass(slots=True)
class Live:
    """A request that a scheduler holds."""

    sent: Request
    request: Any  # vLLM's
    result: RequestResult
    draft_tokens: int
    prefilled: int = 0  # The furthest that any of its chunks has reached.

    def is_decode(self, tokens: int, context: int) -> bool:
        return tokens <= 1 + self.draft_tokens and context >= self.sent.prompt_tokens


class Tally:
    def __init__(self, job: Job, run: Run) -> None:
        self._job, self._run = job, run
        self._awaited = job.window and job.window.request

    def sent(self, request: Request) -> None:
        if request.id == self._awaited:
            self._awaited = None

    def step(
        self,
        engine: "Engine",
        batch: "Batch",
        live: Mapping[str, Live],
        now: float,
        start: float,
        duration: float,
    ) -> None:
        job, run = self._job, self._run
        run.steps += 1
        run.computed_tokens += batch.total
        for new in batch.output.scheduled_new_reqs:
            result = live[new.req_id].result
            if result.scheduled_s is None:
                result.scheduled_s, result.cached_tokens = start, new.num_computed_tokens
        if batch.total > len(batch.tokens):
            self._count_recomputed(batch, live)
        window = job.window
        is_open = window and now >= window.start_s and len(run.step_records) < window.count
        if is_open and not self._awaited:
            self._record(engine, batch, live, now, duration)
        if job.decode_block_size:
            self._count_decodes(batch, live, job.decode_block_size)

    def repeat(self, batch: "Batch", delivered_s: list[float], live: Mapping[str, Live]) -> None:
        """Steps of these sizes from `batch` on, whose tokens were delivered at these times."""
        self._run.steps += len(delivered_s)
        self._run.computed_tokens += batch.total * len(delivered_s)
        gaps_s = array("f", (later - earlier for earlier, later in pairwise(delivered_s)))
        if batch.total > len(batch.tokens):
            self._count_recomputed(batch, live, len(delivered_s))
        for name in compress(batch.tokens, batch.samples):
            result = live[name].result
            result.add_tokens(delivered_s[0], len(delivered_s))
            result.gaps_s.extend(gaps_s)
            result.finish_s = delivered_s[-1]

    def _count_recomputed(self, batch: "Batch", live: Mapping[str, Live], steps: int = 1) -> None:
        for (name, tokens), context in zip(batch.tokens.items(), batch.context, strict=True):
            if tokens > 1 + live[name].draft_tokens:
                each, end = live[name], context + steps * tokens
                outputs = each.result.output_tokens
                before = each.sent.prompt_tokens + outputs - 1 if outputs else each.prefilled
                self._run.recomputed_tokens += max(0, min(end, before) - context)
                each.prefilled = max(each.prefilled, end)

    def _record(
        self,
        engine: "Engine",
        batch: "Batch",
        live: Mapping[str, Live],
        now: float,
        duration: float,
    ) -> None:
        """Steps in which every request simply decodes are left out."""
        chunks = [
            Chunk(name, tokens, context, live[name].sent.prompt_tokens)
            for (name, tokens), context in zip(batch.tokens.items(), batch.context, strict=True)
            if not live[name].is_decode(tokens, context)
        ]
        reasons = engine.policy.explain() if engine.policy else {}
        passed_over = {
            name: str(reasons[name]) if name in reasons else None
            for name, request in engine.scheduler.requests.items()
            if name not in batch.tokens
            and (request.is_prefill_chunk or not request.num_computed_tokens or name in reasons)
        }
        if chunks or passed_over:
            decodes = len(batch.tokens) - len(chunks)
            record = StepRecord(self._run.steps, now, duration, decodes, chunks, passed_over)
            self._run.step_records.append(record)

    def _count_decodes(self, batch: "Batch", live: Mapping[str, Live], block_size: int) -> None:
        blocks = [
            ceil((context + 1) / block_size)
            for (name, tokens), context in zip(batch.tokens.items(), batch.context, strict=True)
            if live[name].is_decode(tokens, context)
        ]
        if blocks:
            self._run.decode_batches[len(blocks), sum(blocks)] += 1
