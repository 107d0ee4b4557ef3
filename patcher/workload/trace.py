"""A trace and its requests."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from patcher.errors import UserError
from patcher.workload.prefix_tree import PrefixTree


class Request(NamedTuple):
    id: str  # Unique within its trace.
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    priority: int  # As in vLLM, lower goes first.
    prefix_node: int  # The prompt is the path to this node, cut to `prompt_tokens`.
    body: str | None = None  # The logged request as JSON, if loaded with `keep_bodies`.


@dataclass(frozen=True)
class Trace:
    name: str
    format: str
    requests: list[Request]  # Never empty; sorted by arrival, the first at 0 s.
    prefixes: PrefixTree
    block_tokens: int | None = None  # How finely sharing is recorded; None if not at all.
    synthetic: bool = False
    estimated: bool = False  # Prompt lengths come from text, without a tokenizer.
    notes: tuple[str, ...] = ()  # What reading had to assume, for the user to see.

    def select(self, skip: int = 0, limit: int | None = None) -> "Trace":
        """The first `limit` requests after the first `skip`, moved to start at 0 s."""
        if skip < 0 or (limit is not None and limit < 1):
            raise UserError("skip must be at least 0, and limit at least 1")
        kept = self.requests[skip:][:limit]
        if not kept:
            raise UserError(
                f"{self.name} has {len(self.requests)} requests, so skipping {skip} leaves none"
            )
        if start := kept[0].arrival_s:
            kept = [r._replace(arrival_s=round(r.arrival_s - start, 6)) for r in kept]
        return replace(self, requests=kept)

    def scale_time(self, factor: float) -> "Trace":
        """Multiply the arrival times: 2 halves the request rate, 0 sends all at once."""
        if not 0 <= factor <= 1e6:
            raise UserError(f"the time scale must be between 0 and 1000000, not {factor}")
        if factor == 1:
            return self
        scaled = [r._replace(arrival_s=round(r.arrival_s * factor, 6)) for r in self.requests]
        return replace(self, requests=scaled)
