"""The CPU time for timing and recording requests, as a share of the scheduler's."""

import gc
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from patcher.lab.engine.activate import activate
from patcher.lab.engine.shape import ModelShape
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.lab.report.text import format_table
from patcher.lab.sim.cost import REFERENCE

# The first steps are all recorded. After them the sample is what it stays.
WARM_UP_STEPS, STEPS = 2200, 3000
# Clients, mean prompt tokens, how many of those all prompts share, and output tokens.
LOADS = {
    "chat, 8 clients": (8, 1000, 0, 200),
    "chat, 64 clients": (64, 1000, 0, 200),
    "short answers, 32 clients": (32, 400, 0, 40),
    "long cached prompts, 16 clients": (16, 21_000, 20_000, 130),
}
SCHEDULER_CALLS = ("add_request", "schedule", "update_from_output")
HOOKS = ("arrived", "scheduled", "step_done", "finished")


class Stopwatch:
    """Adds up calls' thread CPU time. What reading the clock costs is taken off."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def time(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        before = time.thread_time()
        start = time.thread_time()
        result = function(*arguments)
        end = time.thread_time()
        self.seconds[name] += (end - start) - (start - before)
        return result

    def watch(self, name: str, owner: object, methods: tuple[str, ...]) -> None:
        for method in methods:
            setattr(owner, method, partial(self.time, name, getattr(owner, method)))


def measure(folder: str, clients: int, prompt: int, shared: int, output: int) -> list[str]:
    from patcher.lab.engine.core import Engine, build_config

    shape, watches = ModelShape(), {"scheduler": Stopwatch(), "recorder": Stopwatch()}
    # The scheduler is timed without a recorder, so that the timing of hooks is not in its figure.
    engines = {}
    for name in watches:
        options = {"record_trace": folder} if name == "recorder" else {}
        config = build_config(shape, async_scheduling=True, max_num_seqs=256, **options)
        engines[name] = Engine(shape, config, collect_stats=True)
    recorder = engines["recorder"].guard.recorder
    recorder.close()  # Its thread ends; its work is done below, once a modelled second.
    watches["scheduler"].watch("all", engines["scheduler"].scheduler, SCHEDULER_CALLS)
    watches["recorder"].watch("hooks", engines["recorder"].guard, HOOKS)
    now = flushed = 0.0
    engines["recorder"].guard.clock = lambda: now
    sent, rng = 0, random.Random(0)
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            for watch in watches.values():
                watch.seconds.clear()
        if len(engines["scheduler"].scheduler.requests) < clients:
            sent += 1
            own = round((prompt - shared) * rng.uniform(0.5, 1.5))
            for engine in engines.values():
                engine.add(str(sent), [0] * shared + [sent] * own, output)
        for engine in engines.values():
            batch = engine.schedule()
            if len(engine.in_flight) == engine.max_in_flight:
                engine.finish_oldest()
        now += REFERENCE.cost.step_seconds(batch.tokens.values(), batch.context)
        if now - flushed >= 1:
            watches["recorder"].time("writing", recorder.writer.flush)
            flushed = now
    assert not recorder.writer.lost
    scheduler, spent = watches["scheduler"].seconds["all"], watches["recorder"].seconds
    parts = (spent["hooks"], spent["writing"], spent.total())
    return [f"{scheduler / STEPS * 1e6:.0f}", *(f"{part / scheduler:.1%}" for part in parts)]


def main(version: str) -> None:
    activate(patched_tree(stock_tree(version)))
    gc.disable()
    with tempfile.TemporaryDirectory() as folder:
        rows = [[name, *measure(folder, *load)] for name, load in LOADS.items()]
    header = ["Load", "Scheduler, us a step", "In its thread", "In the writer's", "Both"]
    print(f"vLLM {version}, the recorder's share", format_table(header, rows), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "0.35.0")
