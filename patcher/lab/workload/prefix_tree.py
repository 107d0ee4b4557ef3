"""Which prompts share which tokens, in one form for every trace format."""

from array import array

ROOT = 0


class PrefixTree:
    """A node is a run of tokens that follows its parent's; siblings differ from the first.

    Columns, not objects: a million nodes take 16 MB and pickle without recursion.
    """

    def __init__(self) -> None:
        self.parent = array("i", [ROOT])
        self.end = array("i", [0])  # Tokens from the root to the end of the node.
        self.branch = array("i", [0])  # The node's number among its siblings.
        self.child_count = array("i", [0])

    def __len__(self) -> int:
        return len(self.parent)

    def extend(self, parent: int, end: int) -> int:
        """A new node that continues `parent` up to `end` tokens, unless it is that long."""
        if end <= self.end[parent]:
            return parent
        self.parent.append(parent)
        self.end.append(end)
        self.branch.append(self.child_count[parent])
        self.child_count.append(0)
        self.child_count[parent] += 1
        return len(self.parent) - 1

    def path(self, node: int) -> list[int]:
        """The nodes from below the root down to `node`."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parent[node]
        return nodes[::-1]
