import importlib.util
import logging
import sys
from unittest import mock

import pytest

from patcher.engine.wheels import stock_tree


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def mode(request):
    return {"async_scheduling": request.param}


@pytest.fixture(scope="session")
def release(pytestconfig):
    return tuple(int(part) for part in pytestconfig.getoption("--vllm").split(".")[:2])


@pytest.fixture(scope="session")
def stock(pytestconfig):
    """Gives the engine arguments that select the scheduler from the unpatched wheel."""
    folder = stock_tree(pytestconfig.getoption("--vllm")) / "vllm/v1/core/sched"

    def load(name):
        spec = importlib.util.spec_from_file_location(f"vllm.stock_{name}", folder / f"{name}.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    importlib.import_module("vllm.v1.core.sched.async_scheduler")
    sync = load("scheduler")
    with mock.patch.dict(sys.modules, {"vllm.v1.core.sched.scheduler": sync}):
        overlapped = load("async_scheduler")

    def arguments(async_scheduling=False):
        chosen = overlapped.AsyncScheduler if async_scheduling else sync.Scheduler
        return {"scheduler_cls": chosen, "async_scheduling": async_scheduling}

    return arguments


@pytest.fixture
def log(caplog):
    """vLLM's logger does not propagate to the root, where caplog listens."""
    logger = logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
