"""The bound that `adaptive` keeps beside stock with the same other flags, on any set-up."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from patcher.lab.results.record import RequestResult
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.job import Job, job_for
from patcher.lab.workload.trace import Trace
from patcher.serve.knobs.resolve import resolve

STOCK_BUDGET = 8192
_SIZES = ("max_num_batched_tokens", "max_num_seqs")


class Times(NamedTuple):
    total_s: float
    mean_request_s: float  # From arrival to the last token.
    mean_ttft_s: float
    worst_ttft_s: float
    p99_itl_s: float = 0.0  # The bound sets no limit to it.


class Pair(NamedTuple):
    stock: Job
    ours: Job


def shares_of_bound(
    ours: Times, stock: Times, *, has_target: bool = False, fixed_clients: bool = False
) -> dict[str, float]:
    """Each time over its limit, so that anything above 1 breaks the bound."""
    if math.inf in stock:
        raise ValueError("stock left a request unanswered, so it sets no bound")
    limits = {
        "total_s": 1.1 * stock.total_s,
        "mean_request_s": (1.5 if has_target else 1.2) * stock.mean_request_s,
        "worst_ttft_s": 3 * stock.worst_ttft_s + 2,
    }
    if not fixed_clients:  # With them, waiting and decoding trade one for one.
        limits["mean_ttft_s"] = 3 * stock.mean_ttft_s + 0.25
    return {name: getattr(ours, name) / limit for name, limit in limits.items()}


def times_of(results: Sequence[RequestResult]) -> Times:
    """Infinite where a request got no answer."""
    if any(result.failed for result in results):
        return Times(*[math.inf] * len(Times._fields))
    ends = [result.cut_off_s or result.finish_s or 0.0 for result in results]
    stays = [end - result.arrival_s for end, result in zip(ends, results, strict=True)]
    waits = [(result.ttft_ms or 0.0) / 1e3 for result in results]
    gaps = np.concatenate([result.gaps_s for result in results])
    p99_itl_s = float(np.percentile(gaps, 99)) if len(gaps) else 0.0
    return Times(max(ends), fmean(stays), fmean(waits), max(waits), p99_itl_s)


def beside_stock(
    trace: Trace,
    machine: Machine,
    profile: str = "adaptive",
    *,
    target_itl_ms: float | None = None,
    **arguments: object,
) -> Pair:
    """The two jobs that the bound compares. Both get `arguments`, over the profile's own.

    Stock also gets the profile's budget and sequences, if it sets them.
    """
    ours = job_for(trace, machine, resolve({"target_itl_ms": target_itl_ms}, {}, profile))
    sizes = {name: ours.arguments[name] for name in _SIZES if name in ours.arguments}
    return Pair(
        Job(trace, machine, dict(sorted((sizes | arguments).items()))),
        replace(ours, arguments=dict(ours.arguments) | arguments),
    )
