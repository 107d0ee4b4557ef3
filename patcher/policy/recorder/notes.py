"""One request's line in the recording."""

from collections.abc import Container
from typing import Any

from ..targets import extra_args_of
from ..timeline import Timeline
from ..verdict import retry_after_s
from .layout import named_blocks, with_the_rest
from .request_ids import digest_of_engine_id
from .tenants import shown_tenant

Record = dict[str, Any]

# A tier is the client's text, so only these are written.
_TIERS = ("flex", "priority")
_TARGETS = ("target_ttft_ms", "target_itl_ms")
# Eleven days. A longer target means none.
_LONGEST_TARGET_MS = 1e9


def request_record(
    timeline: Timeline, ended: float, block_tokens: int, tenants: Container[str] | None, engine: str
) -> Record:
    """Plain values only, so that the request's tokens and images do not wait for a slow disk."""
    request: Any = timeline.request
    hashes, extra_args = request.block_hashes, extra_args_of(request)
    blocks = min(request.num_prompt_tokens // block_tokens, len(hashes))
    named = named_blocks(blocks, timeline.cached_tokens // block_tokens, block_tokens)
    is_refused = (
        request.status.name == "FINISHED_ERROR" and retry_after_s(request.stop_reason) is not None
    )
    outcome = "refused" if is_refused else request.status.name.removeprefix("FINISHED_").lower()

    def since_arrival(moment: float) -> int:
        return int((moment - timeline.arrived) * 1e6)

    record = {
        "id_digest": digest_of_engine_id(request.request_id, engine),
        "arrival": int(request.arrival_time * 1e6),
        "queued": since_arrival(timeline.queued),
        "finished": since_arrival(ended),
        "outcome": outcome,
        "prompt_tokens": request.num_prompt_tokens,
        "output_tokens": request.num_output_tokens,
        "cached_tokens": timeline.cached_tokens,
        "blocks": blocks,
        "prefix_ids": [hashes[count - 1] for count in named],  # The writer keys them.
    }
    waited_until = timeline.first_token or ended
    if timeline.scheduled is not None:
        record["scheduled"] = since_arrival(timeline.scheduled)
    if request.num_output_tokens or outcome == "stopped":  # A pooling request has no token.
        record["first_token"] = since_arrival(waited_until)
    else:
        record["max_tokens"] = request.max_tokens
    spent = {} if is_refused else with_the_rest(timeline.spent, waited_until - timeline.arrived)
    unless_zero = {
        "priority": request.priority,
        "preemptions": request.num_preemptions,
        "decode_steps": timeline.decode_steps,
        "drafts": timeline.drafts,
        "skips_cache": getattr(request, "skip_reading_prefix_cache", False),
        "spent": {name: int(seconds * 1e6) for name, seconds in spent.items()},
        "tenant": shown_tenant(extra_args, tenants),
    }
    return record | {k: v for k, v in unless_zero.items() if v} | _class_of(extra_args)


def _class_of(extra_args: dict[str, Any]) -> Record:
    record = {}
    if (tier := extra_args.get("service_tier")) in _TIERS:
        record["service_tier"] = tier
    for name in _TARGETS:
        value = extra_args.get(name)
        if type(value) in (int, float) and 0 < extra_args[name] < _LONGEST_TARGET_MS:
            record[name] = value
    return record
