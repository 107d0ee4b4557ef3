"""Keeps a tenant's id, which may be a key, out of vLLM's request log and crash reports."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

from ..values import TENANT


def hide_tenant(describe: Callable[[Any], str]) -> Callable[[Any], str]:
    @wraps(describe)
    def guarded(params: Any) -> str:
        if params.extra_args and TENANT in params.extra_args:
            params = copy.copy(params)
            params.extra_args = params.extra_args | {TENANT: "(hidden)"}
        return describe(params)

    return guarded
