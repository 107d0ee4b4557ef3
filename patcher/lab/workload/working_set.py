"""How much KV cache a trace needs to keep its prefixes, if the least recently used go first."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, groupby, islice
from typing import TypedDict

from patcher.lab.workload.closed_loop import Sender
from patcher.lab.workload.trace import Request, Trace

_KEPT_SHARE = 0.9
_MOST_REQUESTS = 50_000
_THRASHING_MULTIPLE = 2
# Where turns wait for answers, their order depends on the server's speed.
_ASSUMED_TPOT_S = 0.03


class WorkingSet(TypedDict):
    tokens: int  # A cache of this size keeps nine tenths of the reusable tokens.
    kv_tokens: int
    hit_share: float  # Of prompt tokens, with a cache of `kv_tokens`.
    prefill_multiple: float  # Tokens computed with that cache, over those if it never evicted.
    thrashes: bool
    requests: int  # The first so many were looked at.


def find_working_set(trace: Trace, kv_tokens: int) -> WorkingSet | None:
    """None if no prefix is ever used again."""
    if not trace.block_tokens:
        return None
    requests = list(islice(_in_sending_order(trace), _MOST_REQUESTS))
    reuses = sorted(_reuses(trace, requests))
    kept = list(accumulate(tokens for _, tokens in reuses))
    if not kept:
        return None
    total = sum(request.prompt_tokens for request in requests)
    hits = sum(tokens for needed, tokens in reuses if needed <= kv_tokens)
    multiple = (total - hits) / max(total - kept[-1], 1)
    return WorkingSet(
        tokens=reuses[bisect_left(kept, _KEPT_SHARE * kept[-1])][0],
        kv_tokens=kv_tokens,
        hit_share=round(hits / total, 6),
        prefill_multiple=round(multiple, 3),
        thrashes=multiple >= _THRASHING_MULTIPLE,
        requests=len(requests),
    )


def _in_sending_order(trace: Trace) -> Iterator[Request]:
    if not trace.is_closed_loop and trace.time_limit_s is None:
        yield from trace.requests
        return
    sender = Sender(trace)
    ends: list[tuple[float, str]] = []
    while not sender.done:
        if (next_s := sender.next_s) is None or (ends and ends[0][0] <= next_s):
            now_s, request_id = heapq.heappop(ends)
            sender.ended(request_id, now_s)
            continue
        for request in sender.take(next_s):
            heapq.heappush(ends, (next_s + _ASSUMED_TPOT_S * request.output_tokens, request.id))
            yield request


def _reuses(trace: Trace, requests: list[Request]) -> Iterator[tuple[int, int]]:
    """For each stretch of prompt that is used again: the cache that still has it, and its length.

    That is its own length and all that was used since. Tokens belong to their last user.
    """
    tree, owned = trace.prefixes, _Sums(len(requests))
    last_use: dict[int, tuple[int, int]] = {}  # A node's last user, and how much of it that had.
    for user, request in enumerate(requests):
        stretches = []
        for node in tree.path(request.prefix_node):
            size = min(tree.end[node], request.prompt_tokens) - tree.end[tree.parent[node]]
            if size > 0:
                if node in last_use:
                    stretches.append((last_use[node][0], min(size, last_use[node][1])))
                last_use[node] = user, size
        by_owner = groupby(stretches, key=lambda stretch: stretch[0])
        taken = [(owner, sum(size for _, size in sizes)) for owner, sizes in by_owner]
        for owner, tokens in () if request.prompt_logprobs else taken:
            yield owned.after(owner) + tokens, tokens
        for owner, tokens in taken:
            owned.add(owner, -tokens)
        owned.add(user, request.prompt_tokens + request.output_tokens)


class _Sums:
    """A Fenwick tree that sums from a position to the end."""

    def __init__(self, count: int) -> None:
        self._sums = [0] * (count + 1)

    def add(self, position: int, amount: int) -> None:
        while position:
            self._sums[position] += amount
            position &= position - 1

    def after(self, position: int) -> int:
        total, position = 0, position + 1
        while position < len(self._sums):
            total += self._sums[position]
            position += position & -position
        return total
