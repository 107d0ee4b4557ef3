"""Search for the decode buckets that pad a demand least, under the plugin's own look-up.

Buckets are added one by one where they save most, and then moved until no single move helps.
The cost is block padding plus batch padding: blocks alone would be padded least by running
everything at the largest batch size.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil

from patcher.extras import needs_analysis_extra
from patcher.lab.gaudi.loads import with_other_loads
from patcher.serve.gaudi.shapes import Demand, Limits, Shape, overflow_buckets

with needs_analysis_extra("fitting buckets to a trace"):
    import numpy as np
    from numpy.typing import NDArray

# Beyond these many distinct values, only a sample of them can become a bucket.
_BATCH_CANDIDATES = 64
_BLOCK_CANDIDATES = 256
_MOST_MOVES = 4000

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def fit_buckets(demand: Demand, limits: Limits, max_graphs: int) -> list[Shape]:
    """At most `max_graphs` buckets, which also cover the worst case."""
    demand = with_other_loads(demand, limits)
    overflow = overflow_buckets(limits, max(blocks for _, blocks in demand))
    stride = ceil(len(overflow) / max(1, max_graphs // 4))
    return least_padding(demand, limits, max_graphs, overflow[::-stride])


def fit_batch_sizes(demand: Demand, limits: Limits, count: int) -> list[int]:
    """At most `count` batch sizes that pad the batch least, a full batch among them."""
    by_size: dict[Shape, float] = defaultdict(float)
    for (size, _), steps in demand.items():
        by_size[size, size] += steps
    full = (limits.sequences, limits.sequences)
    buckets = least_padding(with_other_loads(by_size, limits), limits, count, [full])
    return sorted({size for size, _ in buckets})


def least_padding(
    demand: Demand, limits: Limits, max_graphs: int, fixed: Sequence[Shape]
) -> list[Shape]:
    """`fixed`, one of which must hold every shape, and the best to add up to `max_graphs`."""
    lattice = _Lattice(demand, limits, fixed)
    kept, chosen = [lattice.cell(bucket) for bucket in fixed], list[int]()
    while len(kept) + len(chosen) < max_graphs:
        savings = lattice.savings(kept + chosen)
        if savings.max() <= lattice.noise:
            break
        chosen.append(int(savings.argmax()))
    settled = 0
    for _ in range(_MOST_MOVES):
        if settled >= len(chosen):
            break
        cell = chosen.pop(0)
        savings = lattice.savings(kept + chosen)
        if savings.max() > savings[cell] + lattice.noise:
            cell, settled = int(savings.argmax()), 0
        chosen.append(cell)
        settled += 1
    return sorted({*fixed, *map(lattice.bucket, chosen)})


class _Lattice:
    """Candidate batch sizes by candidate block counts. Cells count in the plugin's search order."""

    def __init__(self, demand: Demand, limits: Limits, fixed: Sequence[Shape]) -> None:
        sizes, blocks = np.array(list(demand), dtype=np.int64).T
        steps = np.array(list(demand.values()), dtype=np.float64)
        fixed_sizes, fixed_blocks = np.array(fixed, dtype=np.int64).T
        self._sizes = np.union1d(_candidates(sizes, steps, _BATCH_CANDIDATES), fixed_sizes)
        self._blocks = np.unique(
            [*_candidates(blocks, steps, _BLOCK_CANDIDATES), *fixed_blocks, *self._sizes]
        )
        self._width = len(self._blocks)
        self._count = len(self._sizes) * self._width
        rows, columns = np.divmod(np.arange(self._count), self._width)
        # The plugin cuts a bucket down to what its sequences can fill...
        fillable = self._sizes[rows] * float(limits.blocks(limits.model_length))
        self._cell_blocks = np.minimum(self._blocks[columns], fillable)
        # ...and drops one with fewer blocks than sequences.
        self._allowed = self._blocks[columns] >= self._sizes[rows]
        blocks_per_sequence = (steps @ blocks) / (steps @ sizes)
        self._cost = self._cell_blocks + blocks_per_sequence * self._sizes[rows]
        homes = self._sizes.searchsorted(sizes) * self._width + self._blocks.searchsorted(blocks)
        self._homes, home_of = np.unique(homes, return_inverse=True)
        self._steps: Floats = np.bincount(home_of, steps).astype(float)
        self.noise = 1e-7 * float(steps @ blocks)

    def cell(self, bucket: Shape) -> int:
        row, column = self._sizes.searchsorted(bucket[0]), self._blocks.searchsorted(bucket[1])
        return int(row * self._width + column)

    def bucket(self, cell: int) -> Shape:
        return int(self._sizes[cell // self._width]), int(self._cell_blocks[cell])

    def savings(self, chosen: list[int]) -> Floats:
        """For every cell, what a bucket there would save beside the chosen ones."""
        first = np.full(self._count, self._count)
        first[chosen] = chosen
        # A batch gets the first bucket that is no smaller in either direction.
        backwards = first[::-1].reshape(-1, self._width)
        reach = np.minimum.accumulate(np.minimum.accumulate(backwards, axis=0), axis=1)
        now = reach.ravel()[::-1][self._homes]
        paid = self._sum_over_captured(now, self._steps * self._cost[now])
        savings = paid - self._sum_over_captured(now, self._steps) * self._cost
        return np.where(self._allowed, savings, 0)

    def _sum_over_captured(self, now: Ints, weights: Floats) -> Floats:
        """For every cell, the weight of the batches that it holds and would be found first for.

        Those cells lie from the batch's home onwards: in each row before its bucket's, and in
        that row up to the bucket. Mark where these areas start and end, and add up.
        """

        def marks(cells: Ints) -> Floats:
            return np.bincount(cells, weights, self._count).astype(float).reshape(-1, self._width)

        corner = marks(now - now % self._width + self._homes % self._width)
        starts: Floats = (marks(self._homes) - corner).cumsum(axis=0) + corner - marks(now)
        return starts.cumsum(axis=1).ravel()


def _candidates(values: Ints, steps: Floats, most: int) -> Ints:
    """Distinct values, with the largest. A sample is half by frequency and half by ratio."""
    distinct, position = np.unique(values, return_inverse=True)
    if len(distinct) <= most:
        return distinct
    running = np.bincount(position, steps).cumsum()
    frequent = running.searchsorted(np.linspace(0, running[-1], most // 2, endpoint=False))
    spaced = distinct.searchsorted(np.geomspace(distinct[0], distinct[-1], most // 2)[:-1])
    return np.union1d(distinct[[*frequent, *spaced]], distinct[-1:])
