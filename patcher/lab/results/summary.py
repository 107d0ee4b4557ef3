"""The JSON summary of a run. None stands for what is not known, or has no samples."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast, get_args

FORMAT = 1
DEFAULT_SHORT_TOKENS = 2048

Times = Literal["modelled", "measured"]
Statistic = Literal["mean", "p50", "p90", "p95", "p99", "max"]
Metric = Literal["ttft_ms", "itl_ms", "tpot_ms"]
GroupName = Literal["all", "short", "long"]


class Distribution(TypedDict):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Group(TypedDict):
    """Failed requests add no latencies, but the share and the score count them."""

    requests: int
    failed: int
    ttft_ms: Distribution | None
    itl_ms: Distribution | None
    tpot_ms: Distribution | None
    inside_targets: float | None
    score: float | None
    refused: int  # Among the failed.
    unfinished: int  # When a time-limited run ended. Not among the failed.
    accepted_inside_targets: float | None
    requests_per_s: float | None  # The rates are over the whole run's time.
    good_requests_per_s: float | None
    output_tokens_per_s: float | None


class Sessions(TypedDict):
    started: int
    finished: int
    turns_per_s: float | None
    time_s: Distribution | None  # Of the finished ones, pauses included.


class Throughput(TypedDict):
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float


class Summary(TypedDict):
    format: int
    times: Times
    requests: int
    failed: int
    errors: dict[str, int]  # Failed requests by cause, the commonest first.
    total_time_s: float
    throughput: Throughput | None
    cache_hit_share: float | None
    preemptions: int | None
    targets: dict[str, float | None] | None
    inside_targets: float | None
    score: float | None
    short_tokens: int  # A prompt of up to this many tokens is short.
    all: Group
    short: Group
    long: Group
    refused: int
    unfinished: int
    good_requests_per_s: float | None
    sessions: Sessions | None
    classes: dict[str, Group]  # By service tier. Empty where all are of the default one.
    tenant_count: int
    tenants: dict[str, Group]  # The ten busiest, "(others)" and "(none)". Empty without tenants.


def upgraded(saved: Mapping[str, Any]) -> Summary:
    """A summary as an earlier release saved it, with the fields that came later."""
    counts = {"refused": 0, "unfinished": 0, "good_requests_per_s": None}
    unknown = dict.fromkeys(("accepted_inside_targets", "requests_per_s", "output_tokens_per_s"))
    groups = {name: counts | unknown | saved[name] for name in get_args(GroupName) if name in saved}
    later: dict[str, object] = {"sessions": None, "classes": {}, "tenant_count": 0, "tenants": {}}
    return cast(Summary, {**counts, **later, **saved, **groups})
