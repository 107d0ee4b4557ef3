"""A trace and its requests."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from patcher.errors import UserError
from patcher.lab.workload.prefix_tree import PrefixTree


class Request(NamedTuple):
    id: str  # Unique within its trace.
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    priority: int  # As in vLLM, lower goes first.
    prefix_node: int  # The prompt is the path to this node, cut to `prompt_tokens`.
    body: str | None = None  # The logged request as JSON, if loaded with `keep_bodies`.
    session: str | None = None
    # A turn is sent `think_s` after the last of the requests `after` has ended, and its
    # `arrival_s` only orders it: those requests come earlier in the trace, in its session.
    after: tuple[str, ...] = ()
    think_s: float = 0.0
    service_tier: str | None = None
    target_ttft_ms: float | None = None
    target_itl_ms: float | None = None
    tenant: str | None = None
    prompt_logprobs: bool = False  # vLLM then never reads the prefix cache for it.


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
    concurrency: int | None = None  # Closed loop: so many sessions, or lone requests, at a time.
    time_limit_s: float | None = None  # The run ends then.

    @property
    def is_closed_loop(self) -> bool:
        """Whether the server's speed decides when some requests are sent."""
        return self.concurrency is not None or any(request.after for request in self.requests)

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
        """Multiply the arrival and think times: 2 halves the request rate, 0 sends all at once."""
        if not 0 <= factor <= 1e6:
            raise UserError(f"the time scale must be between 0 and 1000000, not {factor}")
        if factor == 1:
            return self
        scaled = [
            r._replace(arrival_s=round(r.arrival_s * factor, 6), think_s=r.think_s * factor)
            for r in self.requests
        ]
        return replace(self, requests=scaled)

    def paced(
        self,
        concurrency: int | None = None,
        max_pause_s: float | None = None,
        time_limit_s: float | None = None,
    ) -> "Trace":
        """The same requests, with these rules for `closed_loop.Sender` to send them by."""
        if concurrency is not None and concurrency < 1:
            raise UserError(f"the concurrency must be at least 1, not {concurrency}")
        requests = self.requests
        if (cap := max_pause_s) is not None:
            requests = [r._replace(think_s=cap) if r.think_s > cap else r for r in requests]
        return replace(self, requests=requests, concurrency=concurrency, time_limit_s=time_limit_s)
