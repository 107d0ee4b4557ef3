"""Runs settings on the real scheduler, and remembers each summary by all that it depends on."""

import json
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import patcher
from patcher.engine.wheels import cache_folder
from patcher.results import Summary, Targets
from patcher.results.summarise import summarise
from patcher.rewrite.payload import fingerprint
from patcher.rewrite.record import digest
from patcher.sim.cost import Machine
from patcher.sim.job import Job
from patcher.sim.simulator import Simulator
from patcher.workload import Trace

from .settings import Setting

_SOURCES = ("sim/run.py", "sim/hashes.py", "engine/core.py", "engine/executor.py")


def good(target_ms: float) -> Targets:
    return Targets(ttft_ms=1000, alone_multiple=3, tpot_ms=target_ms)


class Runner:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._folder = cache_folder() / "bench"
        self._folder.mkdir(parents=True, exist_ok=True)
        package = Path(patcher.__file__).parent
        self._code = [(package / name).read_bytes() for name in _SOURCES]

    def run(
        self, trace: Trace, machine: Machine, settings: Iterable[Setting], targets: Targets
    ) -> dict[Setting, Summary]:
        files = {setting: self._file(trace, machine, setting, targets) for setting in settings}
        futures = {
            setting: self._simulator.submit(
                Job(trace, machine, dict(setting.arguments, async_scheduling=True), setting.patched)
            )
            for setting, file in files.items()
            if not file.exists()
        }
        for setting, future in futures.items():
            summary = summarise(future.result().results, "modelled", targets)
            files[setting].write_text(json.dumps(summary))
        return {setting: json.loads(file.read_text()) for setting, file in files.items()}

    def _file(self, trace: Trace, machine: Machine, setting: Setting, targets: Targets) -> Path:
        inputs: list[Any] = [self._simulator.version, self._code, setting.arguments, targets]
        inputs += [trace.requests, machine, setting.patched and fingerprint()]
        key = repr(inputs).encode() + pickle.dumps((trace.prefixes.parent, trace.prefixes.end))
        return self._folder / f"{digest(key)}.json"
