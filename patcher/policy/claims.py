"""A prompt's claim on one step, and the places where its chunk may end."""

from dataclasses import dataclass
from typing import Any

from .ticket import Request, Scheduler, Ticket, ticket_of


@dataclass(slots=True, eq=False)
class Claim:
    request: Request
    ticket: Ticket
    running: bool
    start: int
    # Tokens to the end of the prompt, and the most of them that one step can take.
    left: int
    usable: int
    # A chunk ends at `usable`, or on a multiple of `block` that is inside none of `spans`.
    block: int = 1
    spans: tuple[tuple[int, int], ...] = ()
    tokens: int = 0
    # Whether an admission passed the check on vLLM's real numbers.
    approved: bool = False

    @property
    def is_divisible(self) -> bool:
        return self.block == 1 and not self.spans

    def lend(self, rank: tuple[Any, ...], until: int) -> None:
        """Another waits for this prompt up to `until`, so that much is as urgent as they are."""
        ticket = self.ticket
        ticket.lent_rank = min(rank, ticket.lent_rank) if self.start < ticket.lent_until else rank
        ticket.lent_until = max(until, ticket.lent_until)

    def round_down(self, tokens: int) -> int:
        if tokens >= self.usable:
            return self.usable
        end = self.start + tokens
        for low, high in self.spans:
            if low < end < high:
                end = low
        return max(0, end - end % self.block - self.start)

    def next_size(self) -> int:
        """The smallest valid chunk larger than the present one."""
        end = self.start + self.tokens + 1
        end += -end % self.block
        for low, high in self.spans:
            if low < end < high:
                end = high
        return min(end - self.start, self.usable)


def drafter_lookahead(scheduler: Scheduler) -> int:
    """How many tokens a speculative drafter reads past the end of a chunk."""
    if hasattr(scheduler, "num_prefill_lookahead"):
        return int(scheduler.num_prefill_lookahead)
    return int(scheduler.use_eagle)


class Cutter:
    """Builds claims that respect vLLM's own limits on where a prompt is cut."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._budget: int = scheduler.max_num_scheduled_tokens
        self._aligned: bool = scheduler.need_mamba_block_aligned_split
        block: int = scheduler.cache_config.block_size
        # vLLM itself steps through a block that is wider than the budget.
        self._block = block if self._aligned and block <= self._budget else 1
        self._whole_images: bool = scheduler.scheduler_config.disable_chunked_mm_input
        self._lookahead = drafter_lookahead(scheduler)

    def claim(self, request: Request, start: int, running: bool) -> Claim:
        ticket = ticket_of(request)
        left = request.num_tokens - start
        if running:
            left += len(request.spec_token_ids) + request.num_output_placeholders
        if left <= 1:
            # vLLM may pad an admission this small to a whole speculative window.
            window = 1 if running else 1 + self._scheduler.num_spec_tokens
            whole = ((start, start + window),) if window > 1 else ()
            return Claim(request, ticket, running, start, window, window, spans=whole)
        usable = left
        if self._aligned:
            hit = start - request.num_computed_tokens
            usable = self._scheduler._mamba_block_aligned_split(request, left, hit) or left
            if start < ticket.checkpoint:
                usable = min(usable, ticket.checkpoint - start)
        spans = self._spans(request) if self._whole_images or self._lookahead > 1 else ()
        return Claim(request, ticket, running, start, left, usable, self._block, spans)

    def keep_checkpoint(self, claim: Claim, position: int) -> None:
        """Makes the prefix up to `position` readable by others once it is computed."""
        if claim.start + claim.tokens > position:
            return
        if not claim.start < claim.ticket.checkpoint < position:
            claim.ticket.checkpoint = position
        if self._aligned:  # Mamba state exists only where a chunk ended
            claim.usable = min(claim.usable, position - claim.start)

    def _spans(self, request: Request) -> tuple[tuple[int, int], ...]:
        """The stretches of a prompt that must go through in one step, in order."""
        spans = []
        if self._whole_images:
            positions = (feature.mm_position for feature in request.mm_features)
            spans = [(at.offset - self._lookahead, at.offset + at.length) for at in positions]
        if self._lookahead > 1:
            spans.append((request.num_tokens - self._lookahead, request.num_tokens))
        next_starts = [low for low, _ in spans[1:]] + [request.num_tokens]
        trimmed = (
            (low, min(high, cut)) for (low, high), cut in zip(spans, next_starts, strict=False)
        )
        return tuple((low, high) for low, high in trimmed if high - low <= self._budget)
