"""What each step did, and why each prompt that got nothing did not."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import Decodes
from ..vllm_view.release import Release, Request
from .queue import Lane
from .reasons import Growth, Reason
from .waiting import Waiting


class StepRecord(NamedTuple):
    """What vLLM really scheduled in a step, whatever was planned."""

    decodes: Decodes
    # The request, where its chunk starts, and its size.
    chunks: tuple[tuple[Request, int, int], ...]
    # Chunks that were planned for and got no tokens.
    empty_chunks: tuple[Chunk, ...]
    # Why each request that was looked at got nothing, and what stopped each lane.
    reasons: Mapping[Request, Reason]
    lane_reasons: tuple[Reason, ...]
    shortage: Reason
    closed: Reason | None
    # The time that the step was to keep to, and why it does not.
    target_s: float
    growth: Growth | None
    # Those that found no KV room or no sequence.
    blocked: tuple[Request, ...]
    # Those left part-way through their prompt.
    partial: list[Request]


class Stats:
    def __init__(self, waiting: Waiting, release: Release) -> None:
        # For each reason, how many requests it has kept waiting, summed over steps.
        self.passed_over: Counter[Reason] = Counter()
        self._waiting = waiting
        self._release = release
        self._last: StepRecord | None = None
        self._reported: dict[str, float] = {}

    def record(self, step: StepRecord | None) -> None:
        """Counts what `reason_for` would say of each request, without walking the queue."""
        self._last = step
        if step is None:
            return
        counts, waiting = self.passed_over, self._waiting
        for lane, reason in self._lanes(step):
            if lane:
                counts[reason] += len(lane)
        for request, reason in step.reasons.items():
            counts[reason] += 1
            if request in waiting.queue:
                counts[step.lane_reasons[waiting.position(request).lane]] -= 1

    def reason_for(self, request: Request) -> Reason | None:
        """Why it got nothing in the last step. None if it got something, or is no prompt."""
        if (step := self._last) is None:
            return None
        if request in step.reasons or request.status.name == "RUNNING":
            return step.reasons.get(request)
        queue = self._waiting.queue
        if deferral := queue.deferral_of(request):
            return deferral.reason
        if request in queue:
            return step.lane_reasons[queue.position_of(request).lane]
        return step.lane_reasons[-1] if self._release.is_ready(request) else Reason.NOT_READY

    def take_gains(self, counters: Mapping[str, float]) -> dict[str, float]:
        """What the reasons and these counters have gained since the last call."""
        totals = {str(reason): float(n) for reason, n in self.passed_over.items()} | {**counters}
        gains = {
            name: total - earlier
            for name, total in totals.items()
            if total > (earlier := self._reported.get(name, 0))
        }
        self._reported = totals
        return gains

    def _lanes(self, step: StepRecord) -> Iterator[tuple[Lane, Reason]]:
        queue = self._waiting.queue
        yield from zip(queue.lanes, step.lane_reasons, strict=True)
        for deferral in queue.deferrals.values():
            yield deferral.lane, deferral.reason
