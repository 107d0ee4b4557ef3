"""The largest chunk that fits a step of a given length."""

from collections.abc import Iterator

from ..vllm_view.chunk import Chunk
from ..closed_loop import STOCK_BUDGET
from ..pacing import STRETCH, Limit
from .step_time import StepTimeModel, Work

_LEAST_CHUNK = 32
# Until larger chunks have been timed, the model is not trusted far beyond those that have.
_FIRST_CHUNK = 256


def least_size(chunk: Chunk) -> int:
    """A step's first prompt always advances, by a whole block or image if it must."""
    return min(chunk.usable, max(_LEAST_CHUNK, chunk.next_size()))


def size_chunk(model: StepTimeModel, chunk: Chunk, budget: int, work: Work, limit: Limit) -> int:
    """`work` is what the step holds so far."""
    tokens = most = min(chunk.usable, budget)
    if limit.growth:
        tokens = min(tokens, STOCK_BUDGET - work.tokens)
    elif work.decodes.requests:
        tokens = min(tokens, max(_FIRST_CHUNK, 2 * model.largest_prefill) - work.prefill_tokens)
    stretched_s = limit.seconds * (1 if limit.is_firm else STRETCH)
    if tokens < chunk.left or tokens > _most_tokens(model, chunk, work, stretched_s):
        tokens = int(max(0, min(tokens, _most_tokens(model, chunk, work, limit.seconds))))
    if work.prefill_tokens or limit.is_firm:
        return chunk.round_down(tokens) if tokens >= min(_LEAST_CHUNK, chunk.usable) else 0
    return chunk.round_down(min(most, max(tokens, least_size(chunk))))


def encoder_tokens(chunk: Chunk, tokens: int) -> int:
    """An image goes through its encoder whole, in the step that reaches its first token."""
    return sum(length for offset, length in _images(chunk) if offset < tokens)


def _most_tokens(model: StepTimeModel, chunk: Chunk, work: Work, seconds: float) -> float:
    tokens, encoded = model.most_tokens(work, chunk.start, seconds), 0
    for offset, length in _images(chunk):
        if tokens <= offset:
            break
        encoded += length
        tokens = max(offset, model.most_tokens(work, chunk.start, seconds, encoded))
    return tokens


def _images(chunk: Chunk) -> Iterator[tuple[int, int]]:
    """Those still ahead: how far from the chunk's start, and how long."""
    for feature in chunk.request.mm_features:
        if (at := feature.mm_position).offset >= chunk.start:
            yield at.offset - chunk.start, at.length
