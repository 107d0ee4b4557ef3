"""Token prompts that share exactly the prefixes that a trace records."""

import random

from patcher.errors import UserError
from patcher.lab.workload.trace import Request, Trace

_POOL_TOKENS = 65_537
_POOL_STRIDE = 40_503  # Spreads consecutive nodes over the pool.


class PromptBuilder:
    """Each node opens with its number among its siblings and goes on with pooled random ids.

    Siblings thus differ in their first token. Only where a node has more children than the
    range has ids do some differ in the second or third instead. Another seed gives other
    prompts with the same structure.
    """

    def __init__(self, trace: Trace, token_range: range, seed: int = 0) -> None:
        if len(token_range) < 2:
            raise UserError("prompts need a range of at least two token ids")
        self._tree = trace.prefixes
        self._range = token_range
        self._pool = random.Random(seed).choices(token_range, k=_POOL_TOKENS)

    def token_ids(self, request: Request) -> list[int]:
        """A new list of `request.prompt_tokens` ids, the same on every call."""
        tokens: list[int] = []
        for node in self._tree.path(request.prefix_node):
            end = min(self._tree.end[node], request.prompt_tokens)
            tokens += self._opening(node)[: end - len(tokens)]
            offset = node * _POOL_STRIDE % _POOL_TOKENS
            while missing := end - len(tokens):
                tokens += self._pool[offset : offset + missing]
                offset = 0
        return tokens

    def _opening(self, node: int) -> list[int]:
        parent, base = self._tree.parent[node], len(self._range)
        shift = self._pool[parent % _POOL_TOKENS]
        digits, place = [], 1
        while place < self._tree.child_count[parent]:
            digits.append(self._range[(self._tree.branch[node] // place + shift) % base])
            place *= base
        return digits
