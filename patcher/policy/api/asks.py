"""Reads what an HTTP request asks for: its tenant, tier and targets, named as in `extra_args`."""

import json
import math
from typing import Any

from starlette.datastructures import Headers

from ..targets import FLEX_TIER, TIER
from ..values import LONGEST_TENANT, TENANT

Asks = dict[str, float | str]

# The last that is present counts: llm-d's earlier spelling, then its present one.
TARGET_HEADERS = {
    "target_ttft_ms": ("x-slo-ttft-ms", "x-llm-d-slo-ttft-ms"),
    "target_itl_ms": ("x-slo-tpot-ms", "x-llm-d-slo-tpot-ms"),
}
# Coding agents let their users add headers, but nothing to the body.
TIER_HEADER = "x-service-tier"
TIERS = ("auto", "default", FLEX_TIER, "scale", "priority")
_KEYS_IN_A_BODY = tuple(f'"{key}"'.encode() for key in (TIER, *TARGET_HEADERS))


class BadValue(ValueError):
    """Never quotes the value, which may be a key."""

    def __init__(self, name: str, expected: str) -> None:
        super().__init__(f"{name} must be {expected}.")
        self.name = name


def read_asks(headers: Headers, body: bytes, tenant_header: str | None) -> Asks:
    """A header overrides the body, since it is what a gateway sets."""
    asks = _from_body(body)
    for target, names in TARGET_HEADERS.items():
        for name in names:
            if name in headers:
                asks[target] = _milliseconds(headers[name], name)
    if TIER_HEADER in headers:
        asks[TIER] = _tier(headers[TIER_HEADER], TIER_HEADER)
    if tenant_header and (tenant := _tenant(headers, tenant_header)):
        asks[TENANT] = tenant
    return asks


def _from_body(content: bytes) -> Asks:
    """Some routes drop these fields, so they are read before vLLM parses the body."""
    if not any(key in content for key in _KEYS_IN_A_BODY):
        return {}  # Most bodies need not be parsed twice.
    try:
        body = json.loads(content)
        given = dict(body.get("vllm_xargs") or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}  # vLLM says what is wrong with it.
    asks: Asks = {
        name: _milliseconds(given[name], f"vllm_xargs.{name}")
        for name in TARGET_HEADERS
        if name in given
    }
    if TIER in given:
        asks[TIER] = _tier(given[TIER], f"vllm_xargs.{TIER}")
    if body.get(TIER) == FLEX_TIER:
        asks[TIER] = FLEX_TIER
    return asks


def _tenant(headers: Headers, name: str) -> str:
    # A gateway that appends its value to the client's sends two lines, or one with a comma.
    lines = (line.encode("latin-1") for line in headers.getlist(name))
    tenant, *others = {value.strip() for value in b",".join(lines).split(b",")}
    if others:
        raise BadValue(name, "given once, and hold no comma")
    if len(tenant) > LONGEST_TENANT:
        raise BadValue(name, f"at most {LONGEST_TENANT} bytes long")
    return tenant.decode(errors="backslashreplace")


def _tier(value: Any, name: str) -> str:
    if value not in TIERS:
        raise BadValue(name, f"one of {', '.join(TIERS)}")
    return str(value)


def _milliseconds(value: Any, name: str) -> float:
    try:
        milliseconds = float(value)
    except (TypeError, ValueError, OverflowError):
        milliseconds = math.nan
    if not 0 < milliseconds < math.inf:
        raise BadValue(name, "a number of milliseconds above 0")
    return milliseconds
