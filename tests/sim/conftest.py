import signal
from contextlib import nullcontext

import pytest

from patcher.lab.sim.simulator import Simulator


@pytest.fixture(scope="package")
def shared_simulator():
    """Starting a worker takes longer than most searches here."""
    with Simulator(workers=1) as shared:
        yield shared


@pytest.fixture
def commands_share_it(shared_simulator, monkeypatch):
    for module in ("plan", "tune", "simulate"):
        shared = nullcontext(shared_simulator)
        monkeypatch.setattr(f"patcher.cli.{module}.Simulator", lambda _, shared=shared: shared)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)
