"""Choose the settings of a grid, and of the plugin's single range, for a demand."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, product
from math import ceil

from patcher.lab.gaudi.padding import measure_padding
from patcher.serve.gaudi.grid import Grid, Lengths, TooManyGraphs, grid_buckets
from patcher.serve.gaudi.plugin import single_range
from patcher.serve.gaudi.shapes import Demand, Limits

_LOW_QUANTILES = (0, 0.01, 0.05, 0.15, 0.3)
_HIGH_QUANTILES = (0.9, 0.97, 0.99, 0.999, 1)


def propose_grid(
    demand: Demand, batch_size_sets: Iterable[Sequence[int]], limits: Limits, max_graphs: int
) -> Grid | None:
    """The one of a few grids with the least block plus batch padding. None if none fits."""

    def cost(grid: Grid) -> float:
        padding = measure_padding(grid_buckets(grid, limits), demand)
        return (padding.blocks or 0) + (padding.batch or 0)

    grids = (g for sizes in batch_size_sets for g in _grids(demand, sizes, limits, max_graphs))
    return min(grids, key=cost, default=None)


def _grids(
    demand: Demand, batch_sizes: Sequence[int], limits: Limits, max_graphs: int
) -> Iterator[Grid]:
    """A few ranges of lengths, each at the finest step that `max_graphs` allows."""
    ends = _blocks_per_sequence(demand, batch_sizes, (*_LOW_QUANTILES, *_HIGH_QUANTILES))
    lows, highs = ends[: len(_LOW_QUANTILES)], ends[len(_LOW_QUANTILES) :]
    for low, high in sorted({*product(lows, highs), (highs[-1], highs[-1])}):
        span = max(1, high - low)
        for step in sorted({ceil(span / parts) for parts in range(1, max_graphs + 1)}):
            tokens = (min(n * limits.block_size, limits.model_length) for n in (low, high, step))
            grid = Grid(Lengths(*tokens), batch_sizes)
            try:
                grid_buckets(grid, limits, max_graphs)
            except TooManyGraphs:
                continue
            yield grid
            break


def propose_single_range(
    demand: Demand, batch_sizes: Sequence[int], limits: Limits, max_graphs: int
) -> tuple[int, int, int]:
    """Minimum, step and maximum: just the demand's span, as finely as `max_graphs` allows."""
    minimum = min(blocks for _, blocks in demand)
    needed = max(batch_sizes[-1], *(blocks for _, blocks in demand))
    step = max(1, (needed - minimum) // max_graphs)
    while True:
        settings = minimum, step, step * ceil(needed / step)
        if step >= needed or len(single_range(batch_sizes, *settings, limits)) <= max_graphs:
            return settings
        step += ceil(step / 100)


def _blocks_per_sequence(
    demand: Demand, batch_sizes: Sequence[int], quantiles: Sequence[float]
) -> list[int]:
    """Quantiles of what a grid has to offer, which counts padded sequences as well."""
    work: dict[int, float] = defaultdict(float)
    for (size, blocks), steps in demand.items():
        work[ceil(blocks / batch_sizes[bisect_left(batch_sizes, size)])] += steps * blocks
    values = sorted(work)
    running = list(accumulate(work[value] for value in values))
    return [values[bisect_left(running, quantile * running[-1])] for quantile in quantiles]
