"""The built-in, synthetic workloads."""

import math
import random
from collections.abc import Callable

from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.trace import Request, Trace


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


def _agents(rng: random.Random, tree: PrefixTree) -> list[Request]:
    """256 agents on one system prompt. Each turn repeats the last prompt and its answer."""
    system = tree.extend(ROOT, 6_000)
    requests = []
    start_s = 0.0
    for agent in range(256):
        node, length = system, tree.end[system] + rng.randint(4_000, 20_000)
        session, arrival_s, think_s = f"a{agent}", start_s, 0.0
        for turn in range(rng.randint(10, 36)):
            node, answer = tree.extend(node, length), _log_normal(rng, 130)
            after = (f"{session}-t{turn - 1}",) if turn else ()
            request = Request(f"{session}-t{turn}", arrival_s, length, answer, 0, node)
            requests.append(request._replace(session=session, after=after, think_s=think_s))
            length += answer + _log_normal(rng, 1_100)
            think_s = round(rng.expovariate(1 / 2), 6)
            arrival_s = round(arrival_s + think_s, 6)
        start_s = round(start_s + rng.expovariate(1 / 25), 6)
    return sorted(requests, key=lambda request: request.arrival_s)


def _log_normal(rng: random.Random, median: int) -> int:
    return min(math.ceil(rng.lognormvariate(math.log(median), 0.6)), 8 * median)


WORKLOADS: dict[str, Callable[[random.Random, PrefixTree], list[Request]]] = {
    "trace-round1": _trace_round1,
    "mixed": _mixed,
    "agents": _agents,
}


def generate(name: str, seed: int = 0) -> Trace:
    tree = PrefixTree()
    requests = WORKLOADS[name](random.Random(seed), tree)
    return Trace(name, "built-in", requests, tree, block_tokens=1, synthetic=True)
