"""Recovers shared prefixes and sessions from the few prefix ids that a recording has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.recording_files import Header, Row, prefix_ids
from patcher.policy.recorder.layout import FINEST_TOKENS


class Link(NamedTuple):
    """Requests go by their position in the recording."""

    earlier: int  # The request whose prompt this one starts like.
    shared_tokens: int
    session: int  # Its first turn.


def find_links(requests: Sequence[tuple[Header, Row]]) -> list[Link]:
    links: list[Link] = []
    # For each prefix: the session that first sent it, and the last request that did.
    seen: dict[tuple[int, bytes], tuple[int, int]] = {}
    for at, (header, row) in enumerate(requests):
        ids = prefix_ids(header, row)
        link = Link(at, 0, at)
        if known := max((key for key in ids.items() if key in seen), default=None):
            origin, earlier = seen[known]
            before = requests[earlier][1]
            shared = max(known[0], min(row.cached_tokens, before.prompt_tokens))
            link = Link(earlier, min(shared, row.prompt_tokens), at)
            # Having only a system prompt in common makes no session.
            if origin == links[earlier].session and _may_follow(row, before):
                common = ids.keys() & prefix_ids(*requests[earlier]).keys()
                differ = min((tokens for tokens in common if tokens > known[0]), default=None)
                # A chat template may word the end of the last prompt differently.
                if differ is None or differ > before.prompt_tokens - FINEST_TOKENS:
                    whole = before.prompt_tokens if differ is None else shared
                    link = Link(earlier, whole, origin)
        links.append(link)
        for key in ids.items():
            seen[key] = (seen[key][0] if key in seen else link.session, at)
    return links


def _may_follow(row: Row, before: Row) -> bool:
    return (
        before.first_token is not None
        and row.arrival >= before.arrival + before.finished
        and row.prompt_tokens > before.prompt_tokens >= 2 * FINEST_TOKENS
    )


def prefix_nodes(lengths: Sequence[int], links: Sequence[Link], tree: PrefixTree) -> Iterator[int]:
    """Each prompt's node. A prompt's own tokens are cut wherever a later one branches off."""
    cuts: defaultdict[int, set[int]] = defaultdict(set)
    owners: list[int] = []
    for owner, shared, _ in links:
        while 0 < shared <= links[owner].shared_tokens:
            owner = owners[owner]
        owners.append(owner)
        cuts[owner].add(shared)
    nodes: dict[tuple[int, int], int] = {}
    for at, (length, link) in enumerate(zip(lengths, links, strict=True)):
        node = nodes[owners[at], link.shared_tokens] if link.shared_tokens else ROOT
        for end in sorted(cuts[at] | {length}):
            node = nodes[at, end] = tree.extend(node, end)
        yield node
