"""The `slots` policy: up to P prompts, at most L of them long, share each step evenly."""

import itertools
from collections.abc import Iterable, Sequence

from .config import Config
from .step.admission import ANY_LENGTH, Admission
from .step.batch import PrefillBatch
from .step.planner import Planner
from .step.queue import Position
from .step.reasons import Reason
from .step.stats import StepRecord
from .vllm_view.chunk import Chunk
from .vllm_view.release import Request
from .vllm_view.state import Key, attempt_of

_SHORT, _LONG = 0, 1


def first_come(request: Request, by_priority: bool) -> Key:
    """vLLM's own order."""
    place = attempt_of(request).place
    if by_priority:
        return (request.priority, request.arrival_time, request.request_id, place)
    return (place,)


class Slots(Planner):
    num_lanes = 2

    def __init__(self, config: Config) -> None:
        self.config = config
        self._rotations = itertools.count(1)

    def position(self, request: Request) -> Position:
        config = self.config
        has_short_slots = config.max_long_partial_prefills < config.max_num_partial_prefills
        lane = _SHORT if has_short_slots and not self._is_long(request) else _LONG
        return Position(first_come(request, config.by_priority), lane)

    def may_stay_partial(self, request: Request, others: Sequence[Request]) -> bool:
        return self._obstacle(self._is_long(request), others) is None

    def plan(self, batch: PrefillBatch, admission: Admission) -> None:
        sharing = [chunk for chunk in batch.chunks if not batch.is_backing_off(chunk)]
        self._fill_slots(batch, admission, sharing)
        if missed := [chunk for chunk in sharing if chunk.attempt.rotation.missed]:
            self._catch_up(batch, missed, sharing)
        self._share_evenly(batch, admission, sharing)
        if batch.budget:
            self._use_leftover(batch, admission)
        partial = [chunk.request for chunk in batch.unfinished]
        for lane in (_SHORT, _LONG):
            if not batch.closed and (reason := self._obstacle(lane == _LONG, partial)):
                batch.lane_reasons[lane] = reason

    def on_scheduled(self, output: object, step: StepRecord | None, timed: object) -> None:
        if step:
            for request, _, _ in step.chunks:
                attempt_of(request).rotation.missed = False
            for chunk in step.empty_chunks:
                chunk.attempt.rotation.missed = not chunk.is_divisible

    def gauges(self, running: Sequence[Request]) -> dict[str, float]:
        return {"long_slots_in_use": sum(map(self._is_long, running))}

    def _is_long(self, request: Request) -> bool:
        """The hit is not looked up again once a request runs, so it then stays long or short."""
        left = request.num_tokens - attempt_of(request).hit.cached
        return left > self.config.long_prefill_token_threshold

    def _obstacle(self, long: bool, partial: Sequence[Request]) -> Reason | None:
        if len(partial) >= self.config.max_num_partial_prefills:
            return Reason.SLOTS
        if long and sum(map(self._is_long, partial)) >= self.config.max_long_partial_prefills:
            return Reason.LONG_SLOTS
        return None

    def _admit(
        self, batch: PrefillBatch, admission: Admission, without_slot: int = 0
    ) -> Chunk | None:
        obstacle = self._obstacle(True, [chunk.request for chunk in batch.unfinished])
        short_limit = without_slot if obstacle is Reason.SLOTS else ANY_LENGTH
        chunk = admission.admit_next((short_limit, without_slot if obstacle else ANY_LENGTH))
        if chunk and not chunk.attempt.rotation.number:
            chunk.attempt.rotation.number = next(self._rotations)
        return chunk

    def _fill_slots(self, batch: PrefillBatch, admission: Admission, sharing: list[Chunk]) -> None:
        while batch.budget and (chunk := self._admit(batch, admission)):
            sharing.append(chunk)

    def _catch_up(self, batch: PrefillBatch, missed: list[Chunk], sharing: list[Chunk]) -> None:
        """Serves first those whose block or image did not fit last time."""
        for chunk in missed:
            if chunk.next_size() > batch.budget:
                # Only the decodes draining can make room, so admit no more of them.
                batch.closed = Reason.ALIGNMENT
                for later in sharing[sharing.index(chunk) + 1 :]:
                    if not later.running:
                        later.usable = 0
                break
        self._rotate(batch, missed)

    def _share_evenly(
        self, batch: PrefillBatch, admission: Admission, sharing: list[Chunk]
    ) -> None:
        """Raises all slots together. A prompt that ends on the way passes its slot on."""
        while sharing:
            first = min(sharing, key=lambda chunk: chunk.usable - chunk.num_new_tokens)
            rise = max(0, first.usable - first.num_new_tokens)
            if rise * len(sharing) > batch.budget:
                break
            for chunk in sharing:
                batch.resize(chunk, chunk.num_new_tokens + rise)
            sharing.remove(first)
            self._fill_slots(batch, admission, sharing)
        if sharing:
            share, spare = divmod(batch.budget, len(sharing))
            for index, chunk in enumerate(sharing):
                batch.resize(
                    chunk, chunk.round_down(chunk.num_new_tokens + share + (index < spare))
                )
            indivisible = [chunk for chunk in sharing if not chunk.is_divisible]
            while batch.budget and self._rotate(batch, indivisible):
                pass

    def _use_leftover(self, batch: PrefillBatch, admission: Admission) -> None:
        """Rounding and backing off leave tokens over. A prompt that ends in them needs no slot."""
        self._top_up(batch, (chunk for chunk in batch.chunks if not batch.is_backing_off(chunk)))
        while batch.budget and (chunk := self._admit(batch, admission, without_slot=batch.budget)):
            self._top_up(batch, [chunk])
        self._top_up(batch, batch.chunks)

    def _rotate(self, batch: PrefillBatch, chunks: list[Chunk]) -> bool:
        """Gives each chunk in rotation its next block or image, if it fits. True if any did."""
        budget = batch.budget
        for chunk in sorted(chunks, key=lambda c: (c.num_new_tokens, c.attempt.rotation.number)):
            size = chunk.next_size()
            if 0 < size - chunk.num_new_tokens <= batch.budget:
                self._grow(batch, chunk, size)
        return batch.budget < budget

    def _top_up(self, batch: PrefillBatch, chunks: Iterable[Chunk]) -> None:
        """Hands what is left to whoever can use it."""
        for chunk in sorted(chunks, key=lambda chunk: chunk.attempt.rotation.number):
            size = chunk.round_down(chunk.num_new_tokens + batch.budget)
            if size > chunk.num_new_tokens:
                self._grow(batch, chunk, size)

    def _grow(self, batch: PrefillBatch, chunk: Chunk, size: int) -> None:
        batch.resize(chunk, size)
        chunk.attempt.rotation.number = next(self._rotations)
