import functools
import logging

import pytest

from benchmarks.stock import stock_arguments
from patcher.rewrite.releases import TESTED_RELEASES


def pytest_collection_modifyitems(config, items):
    if config.getoption("--vllm") != TESTED_RELEASES[-1]:
        items[:] = [item for item in items if not item.get_closest_marker("long_run")]


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def mode(request):
    return {"async_scheduling": request.param}


@pytest.fixture(params=["slots", "adaptive"])
def policy(request):
    from .harness import UNHURRIED, slots  # this file loads before a vLLM is chosen

    return slots(3) if request.param == "slots" else UNHURRIED


@pytest.fixture(scope="session")
def release(pytestconfig):
    return tuple(int(part) for part in pytestconfig.getoption("--vllm").split(".")[:2])


@pytest.fixture(scope="session")
def stock(pytestconfig):
    return functools.partial(stock_arguments, pytestconfig.getoption("--vllm"))


@pytest.fixture
def log(caplog):
    """vLLM's logger does not propagate to the root, where caplog listens."""
    from .harness import Server

    Server()  # newer releases replace the logger's handlers when they build their first config
    logger = logging.getLogger("vllm")
    caplog.handler.setLevel(logging.NOTSET)  # an import of vLLM's API server raises it for good
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
