"""The processes that run jobs on one vLLM tree. `worker` is their other end."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import patcher
from patcher.errors import UserError
from patcher.lab.sim.job import Job, Run

# Called with the number of requests that finished since the last call.
Progress = Callable[[int], object]

# This project goes last on the path, so that the worker's own packages win.
_START = (
    "import sys, pathlib; sys.path.append(sys.argv[1]); "
    "from patcher.lab.sim.worker import main; main(pathlib.Path(sys.argv[2]))"
)


class SettingRefused(UserError):
    """vLLM would not start with a job's settings."""


class Pool:
    """Starts importing vLLM at once, and has as many workers as jobs have run together."""

    def __init__(self, python: Path, tree: Path) -> None:
        self._files, self._lock = contextlib.ExitStack(), threading.Lock()
        self._idle: list[tuple[IO[bytes], IO[bytes]]] = []
        self._log = self._new_log()
        self._orders, theirs = socket.socketpair()
        self._files.enter_context(self._orders)
        with theirs:
            self._parent = subprocess.Popen(
                [python, "-P", "-c", _START, Path(patcher.__file__).parents[1], tree],
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )

    def run(self, job: Job, progress: Progress) -> Run:
        with self._lock:
            channel, log = self._idle.pop() if self._idle else self._new_worker()
        try:
            kind, value = _exchange(channel, job, progress)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            words = _last_line(log) or (self._has_failed() and _last_line(self._log))
            cause = words or "its process was killed, perhaps for lack of memory; try --limit"
            raise UserError(f"vLLM's scheduler stopped: {cause}") from error
        self._idle.append((channel, log))
        if kind == "refused":
            raise SettingRefused(f"vLLM refuses this setting: {value}")
        run: Run = value
        return run

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._parent.pid, signal.SIGKILL)
        self._parent.wait()

    def close(self) -> None:
        """After `kill`, and once no job is running."""
        with contextlib.suppress(OSError):  # a job that was half sent cannot be flushed
            self._files.close()

    def _new_worker(self) -> tuple[IO[bytes], IO[bytes]]:
        (ours, theirs), log = socket.socketpair(), self._new_log()
        with ours, theirs:
            with contextlib.suppress(OSError):  # the job finds that nobody listens, and says why
                socket.send_fds(self._orders, [b"+"], [theirs.fileno(), log.fileno()])
            channel: Any = ours.makefile("rwb")
        return self._files.enter_context(channel), log

    def _new_log(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile())

    def _has_failed(self) -> bool:
        """Its sockets close just before it can be waited for."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._parent.wait(timeout=1) > 0
        return False


def _exchange(channel: IO[bytes], job: Job, progress: Progress) -> tuple[str, Any]:
    pickle.dump(job, channel)
    channel.flush()
    reported = 0
    while (reply := pickle.load(channel))[0] == "progress":
        progress(reply[1] - reported)
        reported = reply[1]
    if reply[0] == "done":
        progress(len(job.trace.requests) - reported)
    return reply[0], reply[1]


def _last_line(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace").strip().rpartition("\n")[2]
