"""A request's class and latency targets: what its client asked for, within the server's floors."""

import math
from typing import Any

from ..server.api_targets import FLEX, TIER
from ..vllm_view.release import Request
from ..config import Config
from ..vllm_view.state import Asked, state_of


def read_asked(request: Request) -> Asked:
    """Not every route validates `vllm_xargs`, so anything but a positive number is ignored."""
    given = getattr(request.sampling_params, "extra_args", None) or {}

    def milliseconds(name: str) -> float | None:
        value: Any = given.get(name)
        return value if type(value) in (int, float) and 0 < value < 1e12 else None

    return Asked(
        given.get(TIER) == FLEX, milliseconds("target_ttft_ms"), milliseconds("target_itl_ms")
    )


def is_flex(request: Request) -> bool:
    return state_of(request).asked.flex


def rank(request: Request, config: Config) -> tuple[bool, int]:
    """Lower goes first, whatever the work or the wait."""
    return is_flex(request), request.priority if config.by_priority else 0


def ttft_target_s(request: Request, config: Config) -> float:
    asked = state_of(request).asked
    return _target_s(asked.ttft_ms, config.min_target_ttft_ms, config.target_ttft_ms, asked.flex)


def itl_target_s(request: Request, config: Config) -> float:
    asked = state_of(request).asked
    return _target_s(asked.itl_ms, config.min_target_itl_ms, config.target_itl_ms, asked.flex)


def _target_s(asked: float | None, floor: float | None, usual: float | None, flex: bool) -> float:
    """Infinite where there is none. The server's own targets are not meant for flex work."""
    if asked:
        return max(asked, floor or usual or 0) / 1000
    return usual / 1000 if usual and not flex else math.inf
