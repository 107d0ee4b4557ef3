"""A process that imports one vLLM tree, and forks a worker for each socket that it is sent.

Importing takes longer than most runs, so it is done once. Workers talk in pickles.
"""

import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from io import BufferedRWPair
from pathlib import Path
from typing import Any

from patcher.lab.engine.activate import activate


def main(tree: Path) -> None:
    activate(tree)
    import patcher.lab.sim.run  # noqa: F401 - for the workers to share

    gc.freeze()
    gc.disable()  # a run makes millions of short-lived objects, and few cycles
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a worker
    orders = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(orders, 1, 2)[1]:
        if not os.fork():
            _work(*descriptors)
        for each in descriptors:
            os.close(each)
    os._exit(0)  # skips seconds of unloading torch


def _work(channel: int, log: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    os.dup2(log, sys.stderr.fileno())
    try:
        _serve(socket.socket(fileno=channel).makefile("rwb"))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(channel: BufferedRWPair) -> None:
    from patcher.lab.sim.run import Simulation

    def reply(kind: str, value: Any) -> None:
        pickle.dump((kind, value), channel)
        channel.flush()

    while True:
        job = pickle.load(channel)
        try:
            simulation = Simulation(job)
        except (ValueError, AssertionError, TypeError) as error:
            reply("refused", _first_complaint(error))
            continue
        reply("done", simulation.run(lambda finished: reply("progress", finished)))
        del simulation
        gc.collect()


def _first_complaint(error: Exception) -> str:
    if hasattr(error, "errors"):  # pydantic's text would quote the whole configuration
        return str(error.errors()[0]["msg"]).removeprefix("Value error, ")
    return str(error) or "an assertion in vLLM's configuration failed"
