"""A process that holds one vLLM tree and runs jobs on it. It talks in pickles over its pipes."""

import gc
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from patcher.engine.activate import activate


def main(tree: Path) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever vLLM prints is not a reply

    def reply(kind: str, value: Any) -> None:
        pickle.dump((kind, value), replies)
        replies.flush()

    activate(tree)
    from patcher.sim.run import Simulation

    gc.freeze()
    gc.disable()  # a run makes millions of short-lived objects, and few cycles
    while True:
        try:
            job = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)  # skips seconds of unloading torch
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
