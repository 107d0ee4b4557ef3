"""A request's class and latency targets: what its client asked for, within the server's floors."""

import math
from typing import Any

from .config import Config
from .values import TENANT, UNNAMED_TENANTS
from .vllm_view.release import Request
from .vllm_view.state import Asked, state_of

TIER, FLEX_TIER = "service_tier", "flex"


def asked(request: Request) -> Asked:
    """Not every route validates `vllm_xargs`, so anything but a positive number is ignored."""
    state = state_of(request)
    if state.asked is None:
        given = extra_args_of(request)
        targets = (_milliseconds(given.get(name)) for name in ("target_ttft_ms", "target_itl_ms"))
        state.asked = Asked(given.get(TIER) == FLEX_TIER, *targets)
    return state.asked


def is_flex(request: Request) -> bool:
    return asked(request).flex


def tenant_of(request: Request) -> str:
    """Requests without the header share one."""
    tenant = extra_args_of(request).get(TENANT)
    return tenant if isinstance(tenant, str) else ""


def tenant_label(tenant: str, config: Config) -> str:
    """Any name but those in the weights may be a secret, and there may be no end to them."""
    return tenant if tenant in config.tenant_weights else UNNAMED_TENANTS


def ttft_target_s(request: Request, config: Config) -> float:
    flex, ttft_ms, _ = asked(request)
    return _target_s(ttft_ms, config.min_target_ttft_ms, config.target_ttft_ms, flex)


def itl_target_s(own: Asked, config: Config) -> float:
    return _target_s(own.itl_ms, config.min_target_itl_ms, config.target_itl_ms, own.flex)


def extra_args_of(request: Request) -> dict[str, Any]:
    return getattr(request.sampling_params, "extra_args", None) or {}


def _milliseconds(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 < value < 1e12 else None


def _target_s(own: float | None, floor: float, usual: float, flex: bool) -> float:
    """Infinite where there is none. The server's own targets are not meant for flex work."""
    if own:
        return max(own, floor or usual) / 1000
    return usual / 1000 if usual and not flex else math.inf
