"""The JSON summary of a run. None stands for what is not known, or has no samples."""

from typing import Literal, TypedDict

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
    """Latencies are of completed requests; the share and the score count failed ones too."""

    requests: int
    failed: int
    ttft_ms: Distribution | None
    itl_ms: Distribution | None
    tpot_ms: Distribution | None
    inside_targets: float | None
    score: float | None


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
