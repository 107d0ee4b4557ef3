"""Decode buckets from sequence lengths: each batch size gets its own range of blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

from patcher.errors import UserError
from patcher.serve.gaudi.shapes import Limits, Shape, doublings, overflow_buckets

# Each graph is compiled at start-up, so more than this is a mistake rather than a choice.
MOST_GRAPHS = 2000

SEQ_MIN = "VLLM_DECODE_SEQ_MIN"
SEQ_MAX = "VLLM_DECODE_SEQ_MAX"
SEQ_STEP = "VLLM_DECODE_SEQ_STEP"
BATCH_SIZES = "DECODE_BATCH_SIZES"


class TooManyGraphs(UserError):
    """A grid is larger than allowed."""


@dataclass(frozen=True)
class Lengths:
    """Tokens in one sequence, its prompt included."""

    minimum: int
    maximum: int
    step: int

    def __post_init__(self) -> None:
        if self.minimum > self.maximum:
            raise UserError(f"{SEQ_MIN}={self.minimum} is above {SEQ_MAX}={self.maximum}")

    def __str__(self) -> str:
        return f"{SEQ_MIN}={self.minimum} {SEQ_MAX}={self.maximum} {SEQ_STEP}={self.step}"


@dataclass(frozen=True)
class Grid:
    lengths: Lengths
    batch_sizes: Sequence[int]

    def __str__(self) -> str:
        return f"{self.lengths} {BATCH_SIZES}={','.join(map(str, self.batch_sizes))}"


def batch_sizes_for(limits: Limits, chosen: Sequence[int] | None) -> list[int]:
    """The chosen sizes or else powers of two, and always a full batch."""
    if not chosen:
        return doublings(1, limits.sequences)
    if max(chosen) > limits.sequences:
        raise UserError(
            f"the batch size {max(chosen)} is above MAX_NUM_SEQS={limits.sequences}, so it would "
            f"never run; drop it from {BATCH_SIZES}, or raise MAX_NUM_SEQS"
        )
    return sorted({*chosen, limits.sequences})


def grid_buckets(grid: Grid, limits: Limits, max_graphs: int = MOST_GRAPHS) -> list[Shape]:
    """The grid and the overflow buckets above it, or an error if they are too many."""
    lengths, batch_sizes = grid.lengths, grid.batch_sizes
    if lengths.maximum > limits.model_length:
        raise UserError(
            f"{SEQ_MAX}={lengths.maximum} is above MAX_MODEL_LEN={limits.model_length}; "
            "lower the one or raise the other"
        )
    # Steps within a block reach every block count, and so do steps of one block.
    tokens = range(lengths.minimum, lengths.maximum, max(lengths.step, limits.block_size))
    buckets: set[Shape] = set()
    if len(tokens) <= MOST_GRAPHS:  # Else it is not worth building, and may not fit in memory.
        per_sequence = {limits.blocks(length) for length in (*tokens, lengths.maximum)}
        buckets = {
            (size, min(size * blocks, limits.most_blocks(size)))
            for size in batch_sizes
            for blocks in per_sequence
        }
        buckets.update(overflow_buckets(limits, max(blocks for _, blocks in buckets)))
    if not 0 < len(buckets) <= max_graphs:
        raise TooManyGraphs(
            f"{lengths} with {len(batch_sizes)} batch sizes makes "
            f"{len(buckets) or f'over {MOST_GRAPHS}'} decode graphs, and the limit is "
            f"{max_graphs}; raise {SEQ_STEP}, narrow the range, or use fewer batch sizes"
        )
    return sorted(buckets)
