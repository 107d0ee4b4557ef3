"""Runs jobs in worker processes, one vLLM tree to a process."""

import contextlib
import os
import pickle
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import patcher
from patcher.engine.interpreter import find_interpreter
from patcher.engine.trees import patched_tree, reverted_copy
from patcher.engine.wheels import stock_tree
from patcher.errors import UserError
from patcher.rewrite.install import find_install
from patcher.rewrite.releases import TESTED_RELEASES
from patcher.sim.job import Job, Run

# Called with the number of requests that finished since the last call.
Progress = Callable[[int], object]

_MOST_WORKERS = 16  # each takes about 1 GB
# This project goes last on the path, so that the worker's own packages win.
_START = (
    "import sys, pathlib; sys.path.append(sys.argv[1]); "
    "from patcher.sim.worker import main; main(pathlib.Path(sys.argv[2]))"
)


class SettingRefused(UserError):
    """vLLM would not start with a job's settings."""


class Simulator:
    """Use as a context manager. Workers start on first use and serve any number of jobs."""

    def __init__(self, version: str | None = None, workers: int | None = None) -> None:
        """Without a version: the installed vLLM if there is one, else the newest tested."""
        self._python = find_interpreter()
        self.version, self._stock = choose_stock_tree(version)
        self.workers = workers or min(_usable_cores(), _MOST_WORKERS)
        self._threads = ThreadPoolExecutor(self.workers)
        self._lock = threading.Lock()
        self._started: list[_Worker] = []
        self._idle: dict[bool, list[_Worker]] = {False: [], True: []}
        self._closed = False

    def submit(self, job: Job, progress: Progress | None = None) -> Future[Run]:
        return self._threads.submit(self._run, job, progress or (lambda finished: None))

    def run_all(self, jobs: Iterable[Job], progress: Progress | None = None) -> list[Run]:
        return [future.result() for future in [self.submit(job, progress) for job in jobs]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._closed = True
            for worker in self._started:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._started:
            worker.close()

    def _run(self, job: Job, progress: Progress) -> Run:
        tree = patched_tree(self._stock) if job.patched else self._stock
        idle = self._idle[job.patched]
        with self._lock:
            if self._closed:
                raise UserError("the simulator was stopped")
            if not idle:
                idle.append(_Worker(self._python, tree))
                self._started.append(idle[0])
            worker = idle.pop()
        try:
            return worker.run(job, progress)
        finally:
            if worker.is_alive:
                idle.append(worker)


def choose_stock_tree(version: str | None) -> tuple[str, Path]:
    if version is None:
        try:
            install = find_install()
        except UserError:
            version = TESTED_RELEASES[-1]
        else:
            return install.version, reverted_copy(install)
    return version, stock_tree(version)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Worker:
    def __init__(self, python: Path, tree: Path) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the worker
        self._process = subprocess.Popen(
            [python, "-P", "-c", _START, Path(patcher.__file__).parents[1], tree],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: Job, progress: Progress) -> Run:
        jobs, replies = self._process.stdin, self._process.stdout
        assert jobs and replies
        reported = 0
        try:
            pickle.dump(job, jobs)
            jobs.flush()
            while (reply := pickle.load(replies))[0] == "progress":
                progress(reply[1] - reported)
                reported = reply[1]
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.kill()
            raise UserError(f"vLLM's scheduler stopped: {self._last_words()}") from error
        if reply[0] == "refused":
            raise SettingRefused(f"vLLM refuses this setting: {reply[1]}")
        progress(len(job.trace.requests) - reported)
        run: Run = reply[1]
        return run

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._log)):
            with contextlib.suppress(OSError):
                stream.close()

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "its process was killed, perhaps for lack of memory"
