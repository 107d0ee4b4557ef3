import random
from collections import Counter
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patcher.lab.gaudi.comparison import Choices, compare_for_trace
from patcher.lab.gaudi.fit import fit_buckets, least_padding
from patcher.lab.gaudi.padding import measure_padding
from patcher.serve.gaudi.shapes import Limits
from tests.gaudi.helpers import SERVER, any_limits, seeded

SMALL = Limits(model_length=100 * 128, sequences=6, budget=2048)
WORST = (6, 60)
small_demands = st.dictionaries(
    st.tuples(st.integers(1, 6), st.integers(6, 40)), st.integers(1, 50), min_size=1, max_size=10
)


def cost(buckets, demand):
    padding = measure_padding(buckets, demand)
    return padding.blocks + padding.batch


def traffic(seed, mean_size):
    rng = random.Random(seed)
    sizes = (max(1, round(rng.gauss(mean_size, mean_size / 3))) for _ in range(1500))
    return Counter((size, sum(rng.choices(range(2, 20), k=size))) for size in sizes if size <= 128)


@seeded
@given(small_demands, st.integers(2, 5))
def test_no_single_move_pads_less(demand, max_graphs):
    buckets = least_padding(demand, SMALL, max_graphs, [WORST])
    assert len(buckets) <= max_graphs
    candidates = list(product(*map(set, zip(*demand, strict=True))))
    for moved in set(buckets) - {WORST}:
        others = set(buckets) - {moved}
        least = min(cost([*others, candidate], demand) for candidate in candidates)
        assert cost(buckets, demand) <= least + 1e-6


@seeded
@given(small_demands)
def test_enough_graphs_leave_no_padding(demand):
    assert cost(least_padding(demand, SMALL, 100, [WORST]), demand) == 0


@seeded
@given(any_limits, st.integers(1, 30), st.randoms())
def test_the_limit_holds_and_the_worst_case_is_covered(limits, max_graphs, rng):
    sizes = [rng.randint(1, limits.sequences) for _ in range(8)]
    demand = {(size, rng.randint(size, limits.most_blocks(size))): 1 for size in sizes}
    buckets = fit_buckets(demand, limits, max_graphs)
    assert len(buckets) <= max_graphs
    assert buckets[-1] == (limits.sequences, limits.most_blocks(limits.sequences))
    longest = limits.blocks(limits.model_length)
    assert all(size <= blocks <= size * longest for size, blocks in buckets)


def test_a_trace_that_shares_more_than_the_allowance_is_still_covered():
    demand = {(128, 12_000): 1}
    assert measure_padding(fit_buckets(demand, SERVER, 8), demand).unwarmed == 0


@pytest.fixture(scope="module")
def comparison():
    return compare_for_trace(Choices(SERVER, None, 3282), traffic(0, 10), traffic(1, 10))


@pytest.mark.parametrize("name", ["fitted", "proposed lengths"])
def test_half_the_defaults_padding_on_unseen_batches_with_no_more_graphs(comparison, name):
    graphs = {plan.name: len(plan.buckets) for plan in comparison.plans}
    assert max(graphs.values()) == graphs["exponential default"]
    held_out = comparison.padding()["held_out"]
    ours, default = held_out[name], held_out["exponential default"]
    assert ours.blocks <= default.blocks / 2
    assert ours.batch <= default.batch / 2


def test_four_times_the_load_is_padded_no_more_than_by_the_default(comparison):
    fitted, *_, default = (cost(plan.buckets, traffic(2, 40)) for plan in comparison.plans)
    assert fitted <= default


def test_held_out_batches_choose_nothing(comparison):
    other = compare_for_trace(Choices(SERVER, None, 3282), traffic(0, 10), traffic(1, 60))
    assert other.plans == comparison.plans


def test_too_few_graphs_for_any_grid():
    comparison = compare_for_trace(Choices(SERVER, [1, 8], 3282, 2), traffic(0, 10), {})
    assert comparison.proposed is None
    assert len(comparison.plans[0].buckets) == 2
