"""The unpatched wheel's scheduler, loaded beside the patched one."""

import functools
import importlib.util
import sys
from unittest import mock

from patcher.engine.wheels import stock_tree


@functools.cache
def _classes(version):
    folder = stock_tree(version) / "vllm/v1/core/sched"

    def load(name):
        spec = importlib.util.spec_from_file_location(f"vllm.stock_{name}", folder / f"{name}.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    importlib.import_module("vllm.v1.core.sched.async_scheduler")
    sync = load("scheduler")
    with mock.patch.dict(sys.modules, {"vllm.v1.core.sched.scheduler": sync}):
        return sync.Scheduler, load("async_scheduler").AsyncScheduler


def stock_arguments(version, async_scheduling=False):
    """The engine arguments that select it."""
    chosen = _classes(version)[async_scheduling]
    return {"scheduler_cls": chosen, "async_scheduling": async_scheduling}
