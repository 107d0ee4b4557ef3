"""Runs jobs on the real scheduler, and remembers what a benchmark reads from each."""

import json
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import patcher
from benchmarks.quality.regret.draws import draw, jobs_for
from patcher.lab.engine.wheels import cache_folder
from patcher.lab.sim.cost import CostModel
from patcher.lab.sim.job import Job, Run
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload.trace import Trace
from patcher.rewrite.payload import fingerprint
from patcher.rewrite.record import digest

# Between them they have every feature that a set-up can draw.
_WITNESS_SEEDS = range(12)
_WITNESS_REQUESTS = 25
_WITNESS_STEPS = (1, 20, 700, 5000, 50_000)  # tokens


class Remembered:
    """A result is kept until its job, the policy or the simulator's behaviour changes."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._folder = cache_folder() / "bench"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._policy = fingerprint()

    def read(self, jobs: Iterable[Job], reader: Callable[[Run], Any], what: str) -> Iterator[Any]:
        """What `reader` gives for each job, as JSON keeps it. `what` names that reading."""
        files = [(job, self._file(job, what)) for job in jobs]
        futures = {file: self._simulator.submit(job) for job, file in files if not file.exists()}
        for _, file in files:
            if file in futures:
                _write(file, json.dumps(reader(futures.pop(file).result())))
            yield json.loads(file.read_text())

    def _file(self, job: Job, what: str) -> Path:
        inputs = (self._behaviour, what, _essence(job), job.patched and self._policy)
        return self._folder / f"{digest(repr(inputs).encode())}.json"

    @cached_property
    def _behaviour(self) -> str:
        """A digest of a few small runs' results. They run again when the source changes."""
        package = Path(patcher.__file__).parent / "lab"
        folders = ("sim", "engine", "workload")
        paths = sorted(path for folder in folders for path in (package / folder).glob("*.py"))
        source = b"".join([self._simulator.version.encode(), *map(Path.read_bytes, paths)])
        file = self._folder / f"{digest(source)}.behaviour"
        if not file.exists():
            jobs = (jobs_for(draw(seed)).stock for seed in _WITNESS_SEEDS)
            runs = self._simulator.run_all(
                Job(job.trace.select(0, _WITNESS_REQUESTS), job.machine, job.arguments)
                for job in jobs
            )
            times = [(r.first_token_s, r.finish_s) for run in runs for r in run.results]
            _write(file, digest(repr((self._simulator.version, times)).encode()))
        return file.read_text()


def _essence(value: Any) -> Any:
    """Fields at their defaults are left out, so that a new option changes no key."""
    if isinstance(value, Trace):
        requests = repr([tuple(request) for request in value.requests]).encode()
        tree = pickle.dumps((value.prefixes.parent, value.prefixes.end))
        return digest(requests + tree), value.concurrency, value.time_limit_s
    if not is_dataclass(value):
        return value
    essence = {
        each.name: _essence(getattr(value, each.name))
        for each in fields(value)
        if each.default is MISSING or getattr(value, each.name) != each.default
    }
    if isinstance(value, CostModel) and (value.curve or value.expert_read_ms):  # No witness has.
        essence["steps"] = [value.step_seconds([tokens], [0]) for tokens in _WITNESS_STEPS]
    return essence


def _write(file: Path, text: str) -> None:
    """Whole or not at all, as a long benchmark is often interrupted."""
    partial = file.with_suffix(f".{threading.get_native_id()}")
    partial.write_text(text)
    partial.replace(file)
