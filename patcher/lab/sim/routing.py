"""Chooses a replica for each request, as vllm-router's policy of the same name does."""

import hashlib
import itertools
import random
from collections.abc import Callable, Sequence

from patcher.lab.workload.prefix_tree import PrefixTree
from patcher.lab.workload.trace import Request

# Given a request and each replica's unfinished requests, the replica's index.
Route = Callable[[Request, Sequence[int]], int]

# vllm-router's defaults.
DEFAULT_ROUTING = "cache_aware"
_CACHE_THRESHOLD = 0.3
_BALANCE_ABS_THRESHOLD, _BALANCE_REL_THRESHOLD = 64, 1.5


def _round_robin(prefixes: PrefixTree) -> Route:
    turns = itertools.count()
    return lambda request, loads: next(turns) % len(loads)


def _power_of_two(prefixes: PrefixTree) -> Route:
    """The less loaded of two replicas drawn at random."""
    rng = random.Random(0)

    def route(request: Request, loads: Sequence[int]) -> int:
        return min(rng.sample(range(len(loads)), min(2, len(loads))), key=loads.__getitem__)

    return route


def _cache_aware(prefixes: PrefixTree) -> Route:
    """The first replica that was sent the longest known prefix, if that is enough of the prompt.

    Otherwise, and while loads are far apart, the least loaded. The router never asks what a
    replica still holds.
    """
    first_sent_to: dict[int, int] = {}

    def route(request: Request, loads: Sequence[int]) -> int:
        length, ends = request.prompt_tokens, prefixes.end
        path = [n for n in prefixes.path(request.prefix_node) if ends[prefixes.parent[n]] < length]
        known = list(itertools.takewhile(first_sent_to.__contains__, path))
        least, most = min(loads), max(loads)
        balanced = most - least <= _BALANCE_ABS_THRESHOLD or most <= least * _BALANCE_REL_THRESHOLD
        if balanced and known and ends[known[-1]] > _CACHE_THRESHOLD * length:
            chosen = first_sent_to[known[-1]]
        else:
            chosen = loads.index(least)
        first_sent_to.update(dict.fromkeys(path[len(known) :], chosen))
        return chosen

    return route


def _consistent_hash(prefixes: PrefixTree) -> Route:
    """By session, which the client must name in a header. The hash is not the router's own."""

    def route(request: Request, loads: Sequence[int]) -> int:
        key = (request.session or request.id).encode(errors="replace")
        return int.from_bytes(hashlib.blake2s(key).digest()) % len(loads)

    return route


ROUTINGS: dict[str, Callable[[PrefixTree], Route]] = {
    "round_robin": _round_robin,
    "power_of_two": _power_of_two,
    "cache_aware": _cache_aware,
    "consistent_hash": _consistent_hash,
}
