"""The built-in, synthetic workloads."""

import random
from collections.abc import Callable

from patcher.workload.prefix_tree import ROOT, PrefixTree
from patcher.workload.trace import Request, Trace


def _trace_round1(rng: random.Random, tree: PrefixTree) -> list[Request]:
    """20 conversations of 6 turns on one system prompt, a wave of turns every 5 s."""
    latest = [tree.extend(ROOT, 6_500)] * 20
    requests = []
    for turn in range(6):
        for conversation, previous in enumerate(latest):
            added = (2_885 if turn else 6_450) + rng.randint(-20, 20)
            length = tree.end[previous] + added
            node = latest[conversation] = tree.extend(previous, length)
            arrival_s = (5_000 * turn + 25 * conversation) / 1000
            requests.append(Request(f"c{conversation}-t{turn}", arrival_s, length, 200, 0, node))
    return requests


def _mixed(rng: random.Random, tree: PrefixTree) -> list[Request]:
    """400 Poisson arrivals at 3 a second, one in ten long, with nothing shared."""
    long = set(rng.sample(range(400), 40))
    requests = []
    arrival_s = 0.0
    for index in range(400):
        length = rng.randint(16_000, 64_000) if index in long else rng.randint(100, 1_500)
        node = tree.extend(ROOT, length)
        requests.append(Request(str(index), arrival_s, length, rng.randint(50, 250), 0, node))
        arrival_s = round(arrival_s + rng.expovariate(3), 6)
    return requests


WORKLOADS: dict[str, Callable[[random.Random, PrefixTree], list[Request]]] = {
    "trace-round1": _trace_round1,
    "mixed": _mixed,
}


def generate(name: str, seed: int = 0) -> Trace:
    tree = PrefixTree()
    requests = WORKLOADS[name](random.Random(seed), tree)
    return Trace(name, "built-in", requests, tree, block_tokens=1, synthetic=True)
