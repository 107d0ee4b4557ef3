"""Turn per-request records into a summary."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from statistics import fmean

from patcher.extras import needs_analysis_extra
from patcher.lab.results.record import DEFAULT_TIER, RequestResult
from patcher.lab.results.summary import (
    DEFAULT_SHORT_TOKENS,
    FORMAT,
    Distribution,
    Group,
    Sessions,
    Summary,
    Throughput,
    Times,
)
from patcher.lab.results.targets import Targets, targets_of
from patcher.lab.workload.tenants import by_tenant, count_tenants

with needs_analysis_extra("summarising latencies"):
    import numpy as np
    from numpy.typing import ArrayLike


def summarise(
    results: Sequence[RequestResult],
    times: Times,
    targets: Targets | None = None,
    short_tokens: int = DEFAULT_SHORT_TOKENS,
) -> Summary:
    completed = [r for r in results if r.completed]
    total_s = _total_time_s(results)
    group = partial(_group, targets=targets, total_s=total_s)
    everything = group(results)
    tiers = defaultdict(list)
    for result in results:
        tiers[result.service_tier or DEFAULT_TIER].append(result)
    preemptions = [r.preemptions for r in results if r.preemptions is not None]
    errors = Counter(
        r.error or ("refused" if r.refused else "no output") for r in results if r.failed
    )
    return Summary(
        format=FORMAT,
        times=times,
        requests=len(results),
        failed=everything["failed"],
        errors=dict(errors.most_common()),
        total_time_s=total_s,
        throughput=_throughput(completed, total_s) if total_s else None,
        cache_hit_share=_cache_hit_share(completed),
        preemptions=sum(preemptions) if preemptions else None,
        targets=asdict(targets) if targets else None,
        inside_targets=everything["inside_targets"],
        score=everything["score"],
        short_tokens=short_tokens,
        all=everything,
        short=group([r for r in results if r.prompt_tokens <= short_tokens]),
        long=group([r for r in results if r.prompt_tokens > short_tokens]),
        refused=everything["refused"],
        unfinished=everything["unfinished"],
        good_requests_per_s=everything["good_requests_per_s"],
        sessions=_sessions(results, total_s),
        classes={tier: group(tiers[tier]) for tier in sorted(tiers) if [*tiers] != [DEFAULT_TIER]},
        tenant_count=count_tenants(results),
        tenants={name: group(own) for name, own in by_tenant(results).items()},
    )


def judged_again(
    summary: Summary, results: Sequence[RequestResult], targets: Targets | None, short_tokens: int
) -> Summary:
    """Under other targets. What stored requests do not tell is kept from their summary."""
    again = summarise(results, summary["times"], targets, short_tokens)
    again["all"]["itl_ms"] = summary["all"]["itl_ms"]
    again["cache_hit_share"] = summary["cache_hit_share"]
    again["preemptions"], again["sessions"] = summary["preemptions"], summary["sessions"]
    return again


def distribution(values: ArrayLike) -> Distribution | None:
    """Percentiles interpolate linearly, as those of `vllm bench serve` do."""
    samples = np.asarray(values, dtype=np.float64)
    if not samples.size:
        return None
    figures = (samples.mean(), *np.percentile(samples, [50, 90, 95, 99, 100]))
    mean, p50, p90, p95, p99, largest = (round(float(figure), 3) for figure in figures)
    return Distribution(mean=mean, p50=p50, p90=p90, p95=p95, p99=p99, max=largest)


def _group(results: Sequence[RequestResult], targets: Targets | None, total_s: float) -> Group:
    timed = [r for r in results if not r.failed]
    completed = [r for r in timed if r.completed]
    gaps_s = np.concatenate([np.empty(0), *(np.asarray(r.gaps_s) for r in timed)])
    judged = [(r, own) for r in results if (own := targets_of(r, targets))]
    good = [r for r, own in judged if own.is_met(r)]
    accepted = sum(not r.refused for r, _ in judged)
    return Group(
        requests=len(results),
        failed=len(results) - len(timed),
        ttft_ms=distribution(_known(r.ttft_ms for r in timed)),
        itl_ms=distribution(gaps_s * 1000),
        tpot_ms=distribution(_known(r.tpot_ms for r in timed)),
        inside_targets=_ratio(len(good), len(judged)),
        score=fmean(own.score(r) for r, own in judged) if judged else None,
        refused=sum(r.refused for r in results),
        unfinished=len(timed) - len(completed),
        accepted_inside_targets=_ratio(len(good), accepted),
        requests_per_s=_ratio(len(completed), total_s),
        good_requests_per_s=_ratio(sum(r.completed for r in good), total_s) if judged else None,
        output_tokens_per_s=_ratio(sum(r.output_tokens for r in completed), total_s),
    )


def _sessions(results: Sequence[RequestResult], total_s: float) -> Sessions | None:
    sessions = defaultdict(list)
    for result in results:
        if result.session is not None:
            sessions[result.session].append(result)
    if not sessions:
        return None
    times_s = [
        _total_time_s(turns)
        for turns in sessions.values()
        if sum(r.completed for r in turns) >= max(len(turns), turns[0].session_turns or 0)
    ]
    return Sessions(
        started=len(sessions),
        finished=len(times_s),
        turns_per_s=_ratio(sum(r.completed for r in results), total_s),
        time_s=distribution(times_s),
    )


def _ratio(count: int, whole: float) -> float | None:
    return count / whole if whole else None


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _total_time_s(results: Sequence[RequestResult]) -> float:
    if not results:
        return 0.0
    end_s = max(r.cut_off_s or r.finish_s or r.arrival_s for r in results)
    return round(end_s - min(r.arrival_s for r in results), 6)


def _throughput(completed: Sequence[RequestResult], total_s: float) -> Throughput:
    return Throughput(
        requests_per_s=len(completed) / total_s,
        prompt_tokens_per_s=sum(r.prompt_tokens for r in completed) / total_s,
        output_tokens_per_s=sum(r.output_tokens for r in completed) / total_s,
    )


def _cache_hit_share(completed: Sequence[RequestResult]) -> float | None:
    # Some servers report cached tokens only where there are any, so a silent request had none.
    if all(r.cached_tokens is None for r in completed):
        return None
    prompt_tokens = sum(r.prompt_tokens for r in completed)
    return sum(r.cached_tokens or 0 for r in completed) / max(prompt_tokens, 1)
