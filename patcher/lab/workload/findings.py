"""What a trace's statistics mean for the prefill knobs, in sentences."""

from typing import TypedDict

from patcher.lab.workload.waves import Waves
from patcher.lab.workload.working_set import WorkingSet


class Long(TypedDict):
    threshold: int
    by_whole_length: int
    by_uncached_length: int


def findings(
    count: int, long: Long, waves: Waves | None, working_set: WorkingSet | None = None
) -> list[str]:
    sentences = [_by_whole_length(count, long)]
    if long["by_uncached_length"] < long["by_whole_length"]:
        sentences.append(
            "Only uncached tokens make a prompt long. If the cache keeps every prefix, "
            f"long requests fall from {long['by_whole_length']:,} to "
            f"{long['by_uncached_length']:,}."
        )
    if waves and waves["size"]["p50"] > 1:
        sentences.append(
            f"Requests arrive in waves of about {waves['size']['p50']:,}: where a wave comes "
            "faster than it is prefilled, its last request waits for the rest."
        )
    if working_set and working_set["thrashes"]:
        sentences.append(
            f"A KV cache of {working_set['kv_tokens']:,} tokens will thrash: prefixes are evicted "
            f"before their next use, so {working_set['prefill_multiple']:.1f} times as many prompt "
            "tokens are computed. Add a host-memory tier with KV_OFFLOAD_GIB, or, for sessions "
            "that return within seconds, use the profile `agents`."
        )
    return sentences


def _by_whole_length(count: int, long: Long) -> str:
    threshold, whole = long["threshold"], long["by_whole_length"]
    if whole == 0:
        return f"No request exceeds {threshold} tokens, so none counts as long."
    if whole == count:
        return (
            f"All {count:,} requests exceed {threshold} tokens. Under the slots policy with "
            "MAX_LONG_PARTIAL_PREFILLS=1 and an empty cache, only one prefills at a time."
        )
    return (
        f"{whole:,} of {count:,} requests exceed {threshold} tokens. Under stock, the other "
        f"{count - whole:,} can wait behind them. PROFILE=adaptive lets those go first."
    )
