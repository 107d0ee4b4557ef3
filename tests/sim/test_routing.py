from collections import Counter

from patcher.lab.sim.routing import ROUTINGS
from patcher.lab.workload import Request
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree


def prompt(tree, parent, length, **fields):
    node = tree.extend(parent, length)
    return Request(str(node), 0.0, length, 1, 0, node, **fields)


def test_cache_aware_follows_a_prefix_that_is_enough_of_the_prompt():
    tree = PrefixTree()
    route, first = ROUTINGS["cache_aware"](tree), prompt(tree, ROOT, 300)
    assert route(first, [1, 0]) == 1
    assert route(prompt(tree, first.prefix_node, 999), [0, 64]) == 1
    assert route(prompt(tree, first.prefix_node, 1001), [0, 1]) == 0


def test_cache_aware_gives_up_affinity_while_loads_are_far_apart():
    tree = PrefixTree()
    route, first = ROUTINGS["cache_aware"](tree), prompt(tree, ROOT, 300)
    loads = ([0, 0], [65, 0], [265, 200], [0, 0])
    assert [route(first, each) for each in loads] == [0, 1, 0, 0]


def test_power_of_two_never_takes_the_most_loaded():
    tree = PrefixTree()
    route, request = ROUTINGS["power_of_two"](tree), prompt(tree, ROOT, 10)
    chosen = Counter(route(request, [5, 9, 0]) for _ in range(300))
    assert chosen[1] == 0 < chosen[0] < chosen[2]


def test_consistent_hash_keeps_a_session_on_one_replica():
    tree = PrefixTree()
    route = ROUTINGS["consistent_hash"](tree)
    turns = [
        [route(prompt(tree, ROOT, 10, session=f"s{n}"), [0, 0, 0]) for n in range(30)]
        for _ in range(2)
    ]
    assert turns[0] == turns[1]
    assert set(turns[0]) == {0, 1, 2}
