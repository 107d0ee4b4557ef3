"""Widen a demand, so that buckets chosen on one load still serve a lighter or heavier one."""

from collections import defaultdict
from math import ceil

from patcher.serve.gaudi.shapes import Demand, Limits

_OTHER_LOADS_SHARE = 0.05


def with_other_loads(demand: Demand, limits: Limits) -> Demand:
    """Add faint copies at half, twice, four times... the batch sizes, each with equal work."""
    mean_size = sum(size * steps for (size, _), steps in demand.items()) / sum(demand.values())
    powers = range(-limits.sequences.bit_length(), limits.sequences.bit_length() + 1)
    factors = [2.0**p for p in powers if p and 0.5 < mean_size * 2.0**p < 2 * limits.sequences]
    mixed = defaultdict(float, demand)
    for factor in factors:
        weight = _OTHER_LOADS_SHARE / len(factors) / factor
        for (size, blocks), steps in demand.items():
            scaled = min(ceil(size * factor), limits.sequences)
            scaled_blocks = min(ceil(blocks * scaled / size), limits.most_blocks(scaled))
            mixed[scaled, scaled_blocks] += weight * steps
    return mixed
