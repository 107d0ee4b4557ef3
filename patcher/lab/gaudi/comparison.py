"""Choose the buckets to write, and set them beside the plugin's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from patcher.errors import UserError
from patcher.lab.gaudi.padding import Padding, measure_padding
from patcher.lab.gaudi.propose import propose_grid, propose_single_range
from patcher.serve.gaudi.grid import MOST_GRAPHS, Grid, Lengths, batch_sizes_for, grid_buckets
from patcher.serve.gaudi.plugin import exponential_default, single_range
from patcher.serve.gaudi.shapes import Demand, Limits, Shape

_EVEN_SAMPLES = 2003  # A prime, so that the samples do not fall in step with a grid.
_LENGTHS_FOR_EACH_SIZE = (4, 6, 8, 12)


@dataclass(frozen=True)
class Plan:
    name: str
    settings: str
    buckets: list[Shape]


@dataclass(frozen=True)
class Comparison:
    plans: list[Plan]
    """The first is the one to write."""
    demands: Mapping[str, Demand]
    proposed: Grid | None = None

    def padding(self) -> dict[str, dict[str, Padding]]:
        """By demand, then by plan."""
        return {
            label: {plan.name: measure_padding(plan.buckets, demand) for plan in self.plans}
            for label, demand in self.demands.items()
        }


@dataclass(frozen=True)
class Choices:
    limits: Limits
    chosen_batch_sizes: Sequence[int] | None
    kv_blocks: int
    """The plugin's default depends on this, so it is assumed where `limits` has none."""
    max_graphs: int | None = None

    @property
    def batch_sizes(self) -> list[int]:
        return batch_sizes_for(self.limits, self.chosen_batch_sizes)

    def given(self, lengths: Lengths, max_graphs: int | None = None) -> Plan:
        grid = Grid(lengths, self.batch_sizes)
        buckets = grid_buckets(grid, self.limits, max_graphs or MOST_GRAPHS)
        return Plan("given lengths", str(grid), buckets)

    def default(self) -> Plan:
        buckets = exponential_default(self.limits, self.kv_blocks)
        return Plan("exponential default", f"for a cache of {self.kv_blocks} blocks", buckets)

    def single_range(self, demand: Demand, max_graphs: int) -> Plan:
        values = propose_single_range(demand, self.batch_sizes, self.limits, max_graphs)
        settings = "VLLM_DECODE_BLOCK_BUCKET_MIN={} _STEP={} _MAX={}".format(*values)
        return Plan("single range", settings, single_range(self.batch_sizes, *values, self.limits))


def compare_for_lengths(choices: Choices, lengths: Lengths) -> Comparison:
    grid = choices.given(lengths, choices.max_graphs)
    demand = _even_demand(choices, lengths)
    plans = [grid, choices.single_range(demand, len(grid.buckets)), choices.default()]
    return Comparison(plans, {"even": demand})


def compare_for_trace(
    choices: Choices, fitting: Demand, held_out: Demand, given: Plan | None = None
) -> Comparison:
    """Every choice is made on `fitting` alone."""
    from patcher.lab.gaudi.fit import fit_batch_sizes, fit_buckets

    if not fitting:
        raise UserError(
            "no request that the buckets would be chosen on decodes: each has at most one "
            "output token, or is longer than the model"
        )
    default = choices.default()
    max_graphs = choices.max_graphs or len(default.buckets)
    limits = choices.limits
    plans = [
        Plan("fitted", f"at most {max_graphs} graphs", fit_buckets(fitting, limits, max_graphs))
    ]
    size_sets = [choices.batch_sizes]
    if not choices.chosen_batch_sizes:
        counts = sorted({ceil(max_graphs / lengths) for lengths in _LENGTHS_FOR_EACH_SIZE})
        size_sets += [fit_batch_sizes(fitting, limits, count) for count in counts]
    if proposed := propose_grid(fitting, size_sets, limits, max_graphs):
        plans.append(Plan("proposed lengths", str(proposed), grid_buckets(proposed, limits)))
    plans += filter(None, (given, choices.single_range(fitting, max_graphs), default))
    demands = {"fitting": fitting, "held_out": held_out} if held_out else {"fitting": fitting}
    return Comparison(plans, demands, proposed)


def _even_demand(choices: Choices, lengths: Lengths) -> Demand:
    """Each batch size equally often, its blocks spread evenly between the two lengths."""
    limits = choices.limits
    demand = {}
    for size in choices.batch_sizes:
        low, high = (
            min(size * limits.blocks(tokens), limits.most_blocks(size))
            for tokens in (lengths.minimum, lengths.maximum)
        )
        count = min(high - low + 1, _EVEN_SAMPLES)
        for sample in range(count):
            demand[size, low + (high - low) * sample // max(1, count - 1)] = 1 / count
    return demand
