"""What each request repeats of earlier ones, and the conversations that this reveals."""

from array import array
from typing import NamedTuple

from patcher.lab.workload.prefix_tree import ROOT
from patcher.lab.workload.trace import Trace

# Some chat templates end a prompt with a few tokens that the next turn does not repeat.
_TEMPLATE_TAIL_TOKENS = 4


class Reuse(NamedTuple):
    reusable_tokens: "array[int]"  # For each request, with a cache that never evicts.
    turns: "array[int]"  # For each conversation, those of one turn included.
    growth_tokens: "array[int]"  # For each turn after a first.


def find_reuse(trace: Trace) -> Reuse:
    """A request is a next turn if it repeats an earlier prompt whole and goes on from there."""
    tree, requests = trace.prefixes, trace.requests
    slack = max((trace.block_tokens or 1) - 1, _TEMPLATE_TAIL_TOKENS)
    computed_to = array("i", [0]) * len(tree)
    first_user = array("i", [0]) * len(tree)
    conversation_of, latest_length = array("i"), array("i")
    reuse = Reuse(array("i"), array("i"), array("i"))
    for index, request in enumerate(requests):
        node, length = request.prefix_node, request.prompt_tokens
        while node != ROOT and not computed_to[node]:
            computed_to[node], first_user[node] = min(tree.end[node], length), index
            node = tree.parent[node]
        reused = min(computed_to[node], length)
        computed_to[node] = max(computed_to[node], min(tree.end[node], length))
        reuse.reusable_tokens.append(0 if request.prompt_logprobs else reused)

        earlier = first_user[node]
        repeats_whole = reused and reused >= requests[earlier].prompt_tokens - slack
        if repeats_whole and length > latest_length[conversation := conversation_of[earlier]]:
            reuse.turns[conversation] += 1
            reuse.growth_tokens.append(length - latest_length[conversation])
            latest_length[conversation] = length
        else:
            conversation = len(reuse.turns)
            reuse.turns.append(1)
            latest_length.append(length)
        conversation_of.append(conversation)
    return reuse
