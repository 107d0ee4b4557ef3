"""One step's prefill batch, and what it may still take: tokens, sequences and KV blocks."""

import math

from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import Decodes
from ..vllm_view.release import Release, Request, Scheduler
from ..vllm_view.room import Room
from .reasons import Growth, Reason


class PrefillBatch:
    def __init__(
        self,
        scheduler: Scheduler,
        release: Release,
        budget: int,
        running: list[Chunk],
        decodes: Decodes,
        frozen: bool,
    ) -> None:
        """`frozen` means that the running prefills take no tokens."""
        self.step_number = scheduler.current_step
        self.budget = self.budget_offered = budget
        self.running = running
        self.decodes = decodes
        self.room = Room(scheduler, release, decodes, [chunk.request for chunk in running])
        # In a second plan for the same step: the (start, tokens) that vLLM already took.
        self.taken: list[tuple[int, int]] = []
        # Chunks that may be given tokens, in the order that vLLM will meet them.
        self.chunks: list[Chunk] = [] if frozen else list(running)
        # Those that leave their prompt part-way through, and those that end it.
        self.unfinished = list(running)
        self.finished: list[Chunk] = []
        # Those of them whose answer goes on.
        self.starting: list[Request] = []
        self.num_admitted = 0
        # Set when nobody else may be admitted.
        self.closed: Reason | None = None
        # What ran out for the chunks that got nothing, and what stopped a lane, if not that.
        self.shortage = Reason.BUDGET
        self.lane_reasons: dict[int, Reason] = {}
        self.passed_over: dict[Request, Reason] = {}
        # Those that found no KV room or no sequence.
        self.blocked: list[Request] = []
        # The time that the step was to keep to, if any, and why it does not.
        self.target_s = math.inf
        self.growth: Growth | None = None
        self._scheduler = scheduler
        in_use = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        self._max_sequences = release.max_sequences
        self.free_sequences = max(0, release.max_sequences - in_use)
        self._adapters: set[int] | None = None

    @property
    def has_free_sequence(self) -> bool:
        return self.num_admitted < self.free_sequences

    def free_share(self) -> float:
        """Of the sequences or the KV cache, whichever has less."""
        sequences = (self.free_sequences - self.num_admitted) / self._max_sequences
        return min(sequences, self.room.free_share())

    def reason_for(self, lane: int) -> Reason:
        return self.lane_reasons.get(lane) or self.closed or self.shortage

    def num_prompts(self, num_waiting: int) -> int:
        """The prompts that could be running if time were no limit."""
        return len(self.running) + max(0, min(num_waiting, self.free_sequences))

    def try_add(self, chunk: Chunk, blocks: int, steps: float, leave: float) -> bool:
        """Admits a waiting request, if its blocks fit for the steps that the prefills will take."""
        if not self.room.try_reserve(chunk.request, blocks, steps, leave):
            return False
        self.num_admitted += 1
        self.chunks.append(chunk)
        self.unfinished.append(chunk)
        if self._adapters is not None and chunk.request.lora_request:
            self._adapters.add(chunk.request.lora_request.lora_int_id)
        return True

    def resize(self, chunk: Chunk, num_new_tokens: int) -> None:
        """A chunk that reaches the end of its prompt is final."""
        self.budget -= num_new_tokens - chunk.num_new_tokens
        if chunk.num_new_tokens < chunk.left <= num_new_tokens:
            self.unfinished.remove(chunk)
            self.finished.append(chunk)
            if chunk.request.max_tokens > 1:
                self.starting.append(chunk.request)
        chunk.num_new_tokens = num_new_tokens

    def is_backing_off(self, chunk: Chunk) -> bool:
        return chunk.running and chunk.attempt.retry.not_before_step > self.step_number

    def lacks_room_for(self, adapter: int) -> bool:
        scheduler = self._scheduler
        if self._adapters is None:
            # Counts running requests that sit this step out too: they will be back.
            requests = (*scheduler.running, *(chunk.request for chunk in self.chunks))
            self._adapters = {r.lora_request.lora_int_id for r in requests if r.lora_request}
        limit: float = scheduler.lora_config.max_loras if scheduler.lora_config else math.inf
        return adapter not in self._adapters and len(self._adapters) >= limit
