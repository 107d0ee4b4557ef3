"""Gathers a request's own targets and tier in its `vllm_xargs`, which reach the scheduler."""

import math
from collections.abc import Mapping
from typing import Any

from ..features.targets import FLEX_TIER, TIER

# The first that is present counts: llm-d's present spelling, then its earlier one.
TARGET_HEADERS = {
    "target_ttft_ms": ("x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"),
    "target_itl_ms": ("x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"),
}
TIERS = ("auto", "default", FLEX_TIER, "scale", "priority")


class BadTarget(ValueError):
    def __init__(self, name: str, expected: str) -> None:
        super().__init__(f"{name} must be {expected}.")
        self.name = name


def gather_targets(body: Any, headers: Mapping[str, str]) -> None:
    """A header overrides the body, since it is what a gateway sets."""
    given = body.vllm_xargs or {}
    found: dict[str, float | str] = {}
    for target, names in TARGET_HEADERS.items():
        if target in given:
            found[target] = _milliseconds(given[target], f"vllm_xargs.{target}")
        for name in reversed(names):
            if name in headers:
                found[target] = _milliseconds(headers[name], name)
    if given.get(TIER, FLEX_TIER) not in TIERS:
        raise BadTarget(f"vllm_xargs.{TIER}", f"one of {', '.join(TIERS)}")
    if getattr(body, TIER, None) == FLEX_TIER:
        found[TIER] = FLEX_TIER
    if found:
        body.vllm_xargs = given | found


def _milliseconds(value: Any, name: str) -> float:
    try:
        milliseconds = float(value)
    except (TypeError, ValueError, OverflowError):
        milliseconds = math.nan
    if not 0 < milliseconds < math.inf:
        raise BadTarget(name, "a number of milliseconds above 0")
    return milliseconds
