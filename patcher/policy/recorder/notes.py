"""What is noted of one request, and its line in the recording."""

from collections.abc import Container
from functools import cache
from typing import Any

from .layout import named_blocks, with_the_rest
from .tenants import shown_tenant

Record = dict[str, Any]

# A tier is the client's text, so only these are written.
_TIERS = ("flex", "priority")
_TARGETS = ("target_ttft_ms", "target_itl_ms")
_LONGEST_TARGET_MS = 1e9


class Notes:
    __slots__ = (
        "_arrived",
        "_ending",
        "_queued",
        "cached_tokens",
        "first_token",
        "request",
        "scheduled",
    )

    def __init__(self, request: Any, arrived: float, queued: float) -> None:
        self.request, self._arrived, self._queued = request, arrived, queued
        self.scheduled: float | None = None
        self.first_token: float | None = None
        self.cached_tokens = 0

    def end(
        self, now: float, block_tokens: int, tenants: Container[str] | None, *, refused: bool
    ) -> None:
        """Lets go of the request, whose tokens and images must not wait for a slow disk."""
        request, self.request = self.request, None
        hashes = request.block_hashes
        blocks = min(request.num_prompt_tokens // block_tokens, len(hashes))
        named = named_blocks(blocks, self.cached_tokens // block_tokens, block_tokens)
        self._ending = (
            now,
            None if refused else request.status,
            request.arrival_time,
            request.num_prompt_tokens,
            request.num_output_tokens,
            request.max_tokens,
            request.priority,
            request.num_preemptions,
            request.sampling_params and request.sampling_params.extra_args,
            tenants,
            getattr(request, "prefill_spent", None),
            getattr(request, "skip_reading_prefix_cache", False),
            blocks,
            [hashes[count - 1] for count in named],
        )

    def as_record(self) -> Record:
        """Called by the writer, which keys the prefix ids."""
        (ended, status, arrival_time, prompt_tokens, output_tokens, max_tokens, priority,
         preemptions, extra_args, tenants, spent, skips_cache, blocks, hashes
         ) = self._ending  # fmt: skip
        outcome = _outcome(status)
        arrived = self._arrived
        record = {
            "arrival": int(arrival_time * 1e6),
            "queued": int((self._queued - arrived) * 1e6),
            "finished": int((ended - arrived) * 1e6),
            "outcome": outcome,
            "prompt_tokens": prompt_tokens,
            "output_tokens": output_tokens,
            "cached_tokens": self.cached_tokens,
            "blocks": blocks,
            "prefix_ids": hashes,
        }
        if self.scheduled is not None:
            record["scheduled"] = int((self.scheduled - arrived) * 1e6)
        if output_tokens or outcome == "stopped":  # A pooling request has no token.
            record["first_token"] = int(((self.first_token or ended) - arrived) * 1e6)
        else:
            record["max_tokens"] = max_tokens
        if priority:
            record["priority"] = priority
        if preemptions:
            record["preemptions"] = preemptions
        if skips_cache:
            record["skips_cache"] = True
        if spent:
            parts = with_the_rest(spent, (self.first_token or ended) - arrived)
            record["spent"] = {name: int(seconds * 1e6) for name, seconds in parts.items()}
        if tenant := shown_tenant(extra_args, tenants):
            record["tenant"] = tenant
        return record | _class_of(extra_args) if extra_args else record


@cache
def _outcome(status: Any) -> str:
    return "refused" if status is None else status.name.removeprefix("FINISHED_").lower()


def _class_of(extra_args: dict[str, Any]) -> Record:
    record = {}
    if (tier := extra_args.get("service_tier")) in _TIERS:
        record["service_tier"] = tier
    for name in _TARGETS:
        value = extra_args.get(name)
        if type(value) in (int, float) and 0 < extra_args[name] < _LONGEST_TARGET_MS:
            record[name] = value
    return record
