"""A prompt's part of one step, and the places where it may end."""

import math
from dataclasses import dataclass

from .release import Release, Request, Scheduler
from .state import Attempt, attempt_of


@dataclass(slots=True, eq=False)
class Chunk:
    request: Request
    attempt: Attempt
    running: bool
    start: int
    # Tokens to the end of the prompt, and the most of them that one step can take.
    left: int
    usable: int
    # A chunk ends at `usable`, or on a multiple of `block` that is inside none of `spans`.
    block: int = 1
    spans: tuple[tuple[int, int], ...] = ()
    num_new_tokens: int = 0

    @property
    def is_divisible(self) -> bool:
        return self.block == 1 and not self.spans

    @property
    def was_declined(self) -> bool:
        """Whether vLLM left out the last chunk that was planned for this prompt."""
        return self.attempt.retry.backoff_steps > 0

    def round_down(self, tokens: int) -> int:
        if tokens >= self.usable:
            return self.usable
        end = self.start + tokens
        for low, high in self.spans:
            if low < end < high:
                end = low
        return max(0, end - end % self.block - self.start)

    def next_size(self) -> int:
        """The smallest valid size above the present one."""
        end = self.start + self.num_new_tokens + 1
        end += -end % self.block
        for low, high in self.spans:
            if low < end < high:
                end = high
        return min(end - self.start, self.usable)


class Alignment:
    """Starts chunks that respect vLLM's own limits on where a prompt is cut."""

    def __init__(self, scheduler: Scheduler, release: Release) -> None:
        self._scheduler = scheduler
        self._budget = scheduler.max_num_scheduled_tokens
        self._aligned = scheduler.need_mamba_block_aligned_split
        block: int = scheduler.cache_config.block_size
        # vLLM itself steps through a block that is wider than the budget.
        block = block if self._aligned and block <= self._budget else 1
        self._block = math.lcm(block, release.chunk_alignment)
        self._whole_images: bool = scheduler.scheduler_config.disable_chunked_mm_input
        self._lookahead = release.lookahead
        # The fewest tokens that a chunk may leave. Under an alignment, one would pass for a decode.
        self._least_tail = max(release.lookahead, 2 * (release.chunk_alignment > 1))

    def empty_chunk(self, request: Request, start: int, running: bool) -> Chunk:
        attempt = attempt_of(request)
        left = request.num_tokens - start
        if running:
            left += len(request.spec_token_ids) + request.num_output_placeholders
        if left <= 1:
            window = 1 if running else self._window(start)
            whole = ((start, start + window),) if window > 1 else ()
            return Chunk(request, attempt, running, start, window, window, spans=whole)
        usable = left
        if self._aligned:
            hit = start - request.num_computed_tokens
            usable = self._scheduler._mamba_block_aligned_split(request, left, hit) or left
            if start < attempt.hit.checkpoint:
                usable = min(usable, attempt.hit.checkpoint - start)
        spans = self._spans(request) if self._whole_images or self._least_tail > 1 else ()
        return Chunk(request, attempt, running, start, left, usable, self._block, spans)

    def _window(self, start: int) -> int:
        """After a hit or beside decodes, vLLM may pad one token to a whole speculative window."""
        drafts, running = self._scheduler.num_spec_tokens, self._scheduler.running
        may_pad = drafts and (start or not all(request.is_prefill_chunk for request in running))
        return 1 + drafts if may_pad else 1

    def _spans(self, request: Request) -> tuple[tuple[int, int], ...]:
        """The stretches of a prompt that must go through in one step, in order."""
        spans = []
        if self._whole_images:
            positions = (feature.mm_position for feature in request.mm_features)
            spans = [(at.offset - self._lookahead, at.offset + at.length) for at in positions]
        if self._least_tail > 1:
            spans.append((request.num_tokens - self._least_tail, request.num_tokens))
        next_starts = [low for low, _ in spans[1:]] + [request.num_tokens]
        trimmed = (
            (low, min(high, cut)) for (low, high), cut in zip(spans, next_starts, strict=False)
        )
        return tuple((low, high) for low, high in trimmed if high - low <= self._budget)
