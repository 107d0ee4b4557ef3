import asyncio
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patcher.lab.results import Targets
from patcher.lab.sim.cost import REFERENCE, CostModel
from patcher.lab.sim.curve import Curve
from patcher.lab.sim.planning.bounds import Bounds
from patcher.lab.sim.planning.search import HOLDS, FleetSearch, Grade, Replica
from patcher.lab.sim.planning.settings import Setting
from patcher.lab.workload import Request, Trace
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree

# A millisecond for each token, and no other cost.
PER_TOKEN = replace(REFERENCE, cost=CostModel(0, 0, 1000, 0, 0))


def search(sizes, needed, changes=(), most_gpus=64, needless=frozenset()):
    """`needed` gives the replicas at which a layout starts to hold."""
    tried = []

    async def judge(layout):
        tried.append(layout)
        share = layout.count / needed(layout)
        return Grade(HOLDS if share >= 1 else share, needless)

    replicas = [Replica("gpu", size, REFERENCE, fewest) for size, fewest in sizes.items()]
    found = FleetSearch(replicas, most_gpus, judge)
    asyncio.run(found.run(Setting("cache_aware"), changes))
    return found.best, tried


@settings(derandomize=True, max_examples=200)
@given(st.dictionaries(st.sampled_from([1, 2, 4, 8]), st.tuples(*[st.integers(1, 40)] * 2)))
def test_the_smallest_fleet_is_found_without_a_run_under_the_bound(cases):
    fewest = {size: min(pair) for size, pair in cases.items()}
    best, tried = search(fewest, lambda layout: max(cases[layout.replica.gpus]))
    smallest = min((size * max(pair) for size, pair in cases.items()), default=65)
    assert (best and best.gpus) == (smallest if smallest <= 64 else None)
    assert all(each.replica.fewest <= each.count and each.gpus <= 64 for each in tried)
    assert len(set(tried)) == len(tried) <= 12 * len(cases)


def test_changes_add_up_and_one_that_does_not_help_is_dropped():
    def needed(layout):
        setting = layout.setting
        return 20 - 0.5 * setting.host_tier - {0: 0, 1: -3, 2: 7.5}[setting.knobs]

    best, _ = search({1: 2}, needed, [{"host_tier": True}, {"knobs": 1}, {"knobs": 2}])
    assert (best.count, best.setting) == (12, Setting("cache_aware", True, 2))


def test_a_change_can_rescue_a_search_in_which_nothing_held():
    best, _ = search({1: 1}, lambda each: 3 if each.setting.knobs else 99, [{"knobs": 1}], 8)
    assert best.count == 3


def test_a_change_that_rescues_a_near_miss_spares_the_larger_fleets():
    best, tried = search({1: 3}, lambda each: 3 if each.setting.knobs else 3.1, [{"knobs": 1}])
    assert (best.count, [each.count for each in tried]) == (3, [3, 3])


def test_changes_that_fail_on_a_near_miss_are_tried_again_on_a_nearer_one():
    best, _ = search({1: 16}, lambda each: 21 if each.setting.knobs else 22, [{"knobs": 1}])
    assert (best.count, best.setting.knobs) == (21, 1)


def test_a_change_that_the_miss_shows_to_be_needless_is_not_run():
    changes = [{"window": True}, {"knobs": 1}]
    _, tried = search({1: 3}, lambda each: 5, changes, needless=frozenset(["window"]))
    assert {(each.setting.window, each.setting.knobs) for each in tried} == {(False, 0), (False, 1)}


def repeated_prompts():
    """Ten prompts of 1,000 tokens in 3 s; the last five repeat the first five."""
    tree = PrefixTree()
    nodes = [tree.extend(ROOT, 1000) for _ in range(5)]
    requests = [Request(str(n), n / 3, 1000, 101, 0, nodes[n % 5]) for n in range(10)]
    return Trace("repeats", "test", requests, tree)


@pytest.mark.parametrize(
    ("targets", "length", "share"),
    [
        (Targets(ttft_ms=1000), 2000, 1),
        (Targets(ttft_ms=999), 2000, 0.5),
        (Targets(ttft_ms=1, alone_multiple=1), 2000, 1),
        (Targets(tpot_ms=0.9), 2000, 0),
        (Targets(ttft_ms=1000), 1100, 0),
    ],
)
def test_the_share_on_an_idle_server_counts_cached_prefixes(targets, length, share):
    machine = replace(PER_TOKEN, shape=replace(PER_TOKEN.shape, max_model_len=length))
    assert Bounds(repeated_prompts()).idle_share(machine, targets) == share


def test_a_fleet_must_keep_up_with_the_work_unless_clients_wait_for_it():
    trace = repeated_prompts()  # 5 s of prompts and 1 s of output.
    assert Bounds(trace.scale_time(0.5)).fewest_replicas(PER_TOKEN) == 5
    assert Bounds(trace.scale_time(0.5)).fewest_replicas(PER_TOKEN, ranks=2) == 3
    measured = CostModel(0, 0, 0, 0, 0, curve=Curve((1, 100, 1000), (20, 100, 1500)))
    assert Bounds(trace.scale_time(0.5)).fewest_replicas(replace(REFERENCE, cost=measured)) == 5
    assert Bounds(trace.paced(concurrency=4)).fewest_replicas(PER_TOKEN) == 1
