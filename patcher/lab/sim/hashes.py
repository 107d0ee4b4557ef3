"""Block hashes taken from a trace's prefix tree: hashing tokens would be a third of a run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from patcher.lab.workload.prefix_tree import PrefixTree
from patcher.lab.workload.trace import Request


def block_hasher(
    tree: PrefixTree, request: Request, number: int, block_size: int
) -> Callable[[Any], list[bytes]]:
    """A block is named by its position and the node that holds its last token."""
    blocks = np.empty(((request.prompt_tokens + request.output_tokens) // block_size + 1, 2), "<i4")
    blocks[:, 0] = np.arange(len(blocks))
    blocks[:, 1] = -1 - number  # blocks with output in them are this request's alone
    start = 0
    for node in tree.path(request.prefix_node):
        end = min(tree.end[node], request.prompt_tokens) // block_size
        blocks[start:end, 1] = node
        start = end
    names = blocks.view("V8").ravel()

    def new_hashes(live: Any) -> list[bytes]:
        known, full = len(live.block_hashes), live.num_tokens // block_size
        return names[known:full].tolist() if full > known else []

    return new_hashes
