"""The unpatched wheel's scheduler, loaded beside the patched one."""

import functools
import importlib.util
import sys
from types import ModuleType
from typing import Any
from unittest import mock

from patcher.lab.engine.wheels import stock_tree


def stock_arguments(version: str, async_scheduling: bool = False) -> dict[str, Any]:
    """The engine arguments that select it."""
    chosen = _classes(version)[async_scheduling]
    return {"scheduler_cls": chosen, "async_scheduling": async_scheduling}


@functools.cache
def _classes(version: str) -> tuple[type, type]:
    folder = stock_tree(version) / "vllm/v1/core/sched"

    def load(name: str) -> ModuleType:
        spec = importlib.util.spec_from_file_location(f"vllm.stock_{name}", folder / f"{name}.py")
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    importlib.import_module("vllm.v1.core.sched.async_scheduler")
    sync = load("scheduler")
    with mock.patch.dict(sys.modules, {"vllm.v1.core.sched.scheduler": sync}):
        return sync.Scheduler, load("async_scheduler").AsyncScheduler
