"""Runs jobs in worker processes, one vLLM tree to a process."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from patcher.errors import UserError
from patcher.lab.engine.interpreter import find_interpreter
from patcher.lab.engine.trees import patched_tree, reverted_copy
from patcher.lab.engine.wheels import stock_tree
from patcher.lab.sim.job import Job, Run
from patcher.lab.sim.pool import Pool, Progress
from patcher.rewrite.install import find_install
from patcher.rewrite.releases import TESTED_RELEASES

_MOST_WORKERS = 16


class Simulator:
    """Use as a context manager. Workers start on first use and serve any number of jobs."""

    def __init__(self, version: str | None = None, workers: int | None = None) -> None:
        """Without a version: the installed vLLM if there is one, else the newest tested."""
        self._python = find_interpreter()
        self.version, self._stock = choose_stock_tree(version)
        self.workers = workers or min(_usable_cores(), _MOST_WORKERS)
        self._threads = ThreadPoolExecutor(self.workers)
        self._lock = threading.Lock()
        self._pools: dict[bool, Pool] = {}
        self._closed = False

    def submit(self, job: Job, progress: Progress | None = None) -> Future[Run]:
        with self._lock:
            if self._closed:
                raise UserError("the simulator was stopped")
            if job.patched not in self._pools:
                tree = patched_tree(self._stock) if job.patched else self._stock
                self._pools[job.patched] = Pool(self._python, tree)
            run = self._pools[job.patched].run
            return self._threads.submit(run, job, progress or (lambda finished: None))

    def run_all(self, jobs: Iterable[Job], progress: Progress | None = None) -> list[Run]:
        return [future.result() for future in [self.submit(job, progress) for job in jobs]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools.values():
            pool.kill()
        self._threads.shutdown()
        for pool in self._pools.values():
            pool.close()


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
