"""Find the common prefixes of prompts as they stream by, with a radix tree."""

from array import array
from bisect import bisect
from collections.abc import Callable, Hashable, Mapping

from patcher.lab.workload.prefix_tree import ROOT, PrefixTree


class PrefixIndex:
    """Prompts are strings of fixed-width units: block ids, token ids or bytes of text."""

    def __init__(self, unit_bytes: int) -> None:
        self._width = unit_bytes
        self._edge = [b""]
        self._parent = array("i", [ROOT])
        self._end = array("i", [0])  # In bytes.
        self._child: dict[int, int] = {}
        self._roots: dict[Hashable, int] = {}

    def add(self, prompt: bytes, scope: Hashable = None) -> int:
        """The node at which `prompt` ends. Later additions leave it valid.

        Prompts of different scopes, such as models, share nothing.
        """
        if scope not in self._roots:
            self._roots[scope] = self._attach(ROOT, b"") if self._roots else ROOT
        node, position = self._roots[scope], 0
        while position < len(prompt):
            child = self._child.get(self._key(node, prompt, position))
            if child is None:
                return self._attach(node, prompt[position:])
            if not prompt.startswith(self._edge[child], position):
                child = self._split(child, self._common_bytes(self._edge[child], prompt, position))
            node, position = child, self._end[child]
        return node

    def units(self, node: int) -> int:
        return self._end[node] // self._width

    def to_tree(
        self, tokens_in: Callable[[int], int], counted: Mapping[int, int] | None = None
    ) -> tuple[PrefixTree, "array[int]"]:
        """The tree in tokens, given the tokens in so many units, and each node's number in it.

        The true lengths of the nodes in `counted` also correct those above them, in proportion.
        No prompt can be added afterwards: the content is dropped, to keep the peak memory down.
        """
        del self._edge, self._child
        nodes = sorted(range(1, len(self._end)), key=self._end.__getitem__)
        scale = {node: true / tokens_in(self.units(node)) for node, true in (counted or {}).items()}
        for node in reversed(nodes if scale else ()):
            if node in scale:
                scale.setdefault(self._parent[node], scale[node])
        tree = PrefixTree()
        renumbered = array("i", [ROOT]) * len(self._end)
        for node in nodes:
            tokens = round(tokens_in(self.units(node)) * scale.get(node, 1))
            renumbered[node] = tree.extend(renumbered[self._parent[node]], tokens)
        return tree, renumbered

    def _key(self, parent: int, content: bytes, position: int = 0) -> int:
        return int.from_bytes(content[position : position + self._width]) << 32 | parent

    def _attach(self, parent: int, edge: bytes) -> int:
        node = len(self._edge)
        if edge:
            self._child[self._key(parent, edge)] = node
        self._edge.append(edge)
        self._parent.append(parent)
        self._end.append(self._end[parent] + len(edge))
        return node

    def _split(self, node: int, at: int) -> int:
        edge = self._edge[node]
        upper = self._attach(self._parent[node], edge[:at])
        self._edge[node], self._parent[node] = edge[at:], upper
        self._child[self._key(upper, edge, at)] = node
        return upper

    def _common_bytes(self, edge: bytes, prompt: bytes, position: int) -> int:
        # Bisect, so that the comparing is done in C.
        ends = range(0, len(edge), self._width)
        return ends[
            bisect(ends, False, key=lambda n: not prompt.startswith(edge[:n], position)) - 1
        ]
