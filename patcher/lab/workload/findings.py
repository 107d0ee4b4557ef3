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
            "The scheduler classes a prompt by what the prefix cache lacks: if the cache keeps "
            f"every prefix, long requests fall from {long['by_whole_length']:,} to "
            f"{long['by_uncached_length']:,}, and L limits only those."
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
        return f"No request exceeds {threshold} tokens, so at that threshold L limits nothing."
    if whole == count:
        return (
            f"All {count:,} requests exceed {threshold} tokens, so with L=1 and a cold cache "
            "only one prefills at a time."
        )
    return (
        f"{whole:,} of {count:,} requests exceed {threshold} tokens. With L below P, the other "
        f"{count - whole:,} keep a slot that long prompts cannot take."
    )
