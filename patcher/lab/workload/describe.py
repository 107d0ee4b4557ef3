"""The statistics of a trace, as the JSON of `vllm-prefill trace`."""

from array import array
from collections import Counter
from typing import TypedDict

from patcher.lab.workload.findings import Long, findings
from patcher.lab.workload.reuse import Reuse, find_reuse
from patcher.lab.workload.spread import Spread, spread
from patcher.lab.workload.tenants import by_tenant, count_tenants
from patcher.lab.workload.trace import Trace
from patcher.lab.workload.waves import Waves, find_waves, peak_per_second
from patcher.lab.workload.working_set import WorkingSet, find_working_set

FORMAT = 1
DEFAULT_THRESHOLD = 8192


class Conversations(TypedDict):
    count: int  # Of those with two turns or more.
    turns: Spread
    growth_tokens: Spread


class Sessions(TypedDict):
    count: int  # Of those that the trace names.
    turns: Spread
    think_s: Spread | None  # None if no turn waits for another.


class ReusablePrefix(TypedDict):
    share: float
    tokens: Spread
    block_tokens: int


class Demand(TypedDict):
    requests: int
    prompt_tokens: int  # In all.
    output_tokens: int


class Description(TypedDict):
    format: int
    name: str
    trace_format: str
    synthetic: bool
    estimated: bool
    requests: int
    duration_s: float
    requests_per_s: float | None
    peak_requests_per_s: int
    waves: Waves | None
    prompt_tokens: Spread
    uncached_tokens: Spread
    output_tokens: Spread
    conversations: Conversations | None
    reusable_prefix: ReusablePrefix | None
    long: Long
    findings: list[str]
    notes: list[str]
    sessions: Sessions | None
    classes: dict[str, int]  # Requests by `service_tier`; empty if none has one.
    working_set: WorkingSet | None
    tenant_count: int
    tenants: dict[str, Demand]  # Grouped by `by_tenant`.


def describe(
    trace: Trace, threshold: int = DEFAULT_THRESHOLD, kv_tokens: int | None = None
) -> Description:
    """The working set is given only beside the size of a KV cache."""
    count = len(trace.requests)
    arrivals = array("d", (request.arrival_s for request in trace.requests))
    prompts = array("i", (request.prompt_tokens for request in trace.requests))
    reuse = find_reuse(trace)
    uncached = array("i", (a - b for a, b in zip(prompts, reuse.reusable_tokens, strict=True)))
    long = Long(
        threshold=threshold,
        by_whole_length=sum(length > threshold for length in prompts),
        by_uncached_length=sum(length > threshold for length in uncached),
    )
    prefix = None
    if trace.block_tokens:
        prefix = ReusablePrefix(
            share=round(sum(reuse.reusable_tokens) / sum(prompts), 6),
            tokens=spread(reuse.reusable_tokens),
            block_tokens=trace.block_tokens,
        )
    waves = find_waves(arrivals)
    working_set = find_working_set(trace, kv_tokens) if kv_tokens else None
    tiers = Counter(request.service_tier or "default" for request in trace.requests)
    return Description(
        format=FORMAT,
        name=trace.name,
        trace_format=trace.format,
        synthetic=trace.synthetic,
        estimated=trace.estimated,
        requests=count,
        duration_s=arrivals[-1],
        requests_per_s=round(count / arrivals[-1], 6) if arrivals[-1] else None,
        peak_requests_per_s=peak_per_second(arrivals),
        waves=waves,
        prompt_tokens=spread(prompts),
        uncached_tokens=spread(uncached),
        output_tokens=spread(request.output_tokens for request in trace.requests),
        conversations=_conversations(reuse),
        reusable_prefix=prefix,
        long=long,
        findings=findings(count, long, waves, working_set),
        notes=list(trace.notes),
        sessions=_sessions(trace),
        classes={} if tiers.keys() == {"default"} else dict(tiers.most_common()),
        working_set=working_set,
        tenant_count=count_tenants(trace.requests),
        tenants={
            name: Demand(
                requests=len(own),
                prompt_tokens=sum(request.prompt_tokens for request in own),
                output_tokens=sum(request.output_tokens for request in own),
            )
            for name, own in by_tenant(trace.requests).items()
        },
    )


def _sessions(trace: Trace) -> Sessions | None:
    turns = Counter(request.session for request in trace.requests if request.session)
    if not turns:
        return None
    pauses = [request.think_s for request in trace.requests if request.after]
    return Sessions(
        count=len(turns), turns=spread(turns.values()), think_s=spread(pauses) if pauses else None
    )


def _conversations(reuse: Reuse) -> Conversations | None:
    turns = [count for count in reuse.turns if count > 1]
    if not turns:
        return None
    return Conversations(
        count=len(turns), turns=spread(turns), growth_tokens=spread(reuse.growth_tokens)
    )
