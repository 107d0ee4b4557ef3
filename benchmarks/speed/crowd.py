"""`schedule()` with 1,000 running and 20,000 waiting, beside the unpatched one in the same run."""

import argparse
import gc
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from benchmarks.quality.graphs import SMALL
from benchmarks.speed.scheduler import Load, Queue
from benchmarks.stock import stock_arguments
from patcher.lab.engine.activate import activate
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.lab.report.text import format_table
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.effects import Effects
from patcher.lab.sim.job import Job
from patcher.lab.workload import load_trace

RUNNING, WAITING = 1000, 20_000
QUEUE = Queue(length=200, output=200, spread=True)
WARM_UP_STEPS, ROUNDS, STEPS_PER_ROUND = 250, 12, 10
# Enough for the policy to move, or take in, every waiting request.
STEPS_AFTER_A_CHANGE = 200
SIZES = {"max_num_seqs": RUNNING, "max_num_batched_tokens": 8192}
ADAPTIVE = SIZES | {"prefill_policy": "adaptive", "min_target_itl_ms": 10}


def warmed_up(arguments: dict[str, Any], **asked: object) -> Load:
    load = Load(QUEUE._replace(asked=asked), arguments)
    load.run(WARM_UP_STEPS, WAITING)
    return load


def mean_row(name: str, ours: Load, stock: Load) -> list[str]:
    rounds = [
        [fmean(t.schedule_s for t in load.run(STEPS_PER_ROUND, WAITING)) for load in (stock, ours)]
        for _ in range(ROUNDS)
    ]
    return row(f"Mean, {name}", *map(fmean, zip(*rounds, strict=True)))


def longest_s(load: Load, change: Callable[[], object] = lambda: None) -> float:
    """The change counts towards the next `schedule()`, which is where a server makes it."""
    began = time.thread_time()
    change()
    change_s = time.thread_time() - began
    first, *others = (step.schedule_s for step in load.run(STEPS_AFTER_A_CHANGE, WAITING))
    return max(change_s + first, *others)


def row(name: str, stock_s: float, ours_s: float) -> list[str]:
    return [name, f"{stock_s * 1e6:,.0f}", f"{ours_s * 1e6:,.0f}", f"{ours_s / stock_s:.2f}"]


def crowd_table(version: str) -> str:
    stock, ours = warmed_up(SIZES | stock_arguments(version, True)), warmed_up(ADAPTIVE)
    rows = [mean_row("plain requests", ours, stock)]
    stock_s, guard = longest_s(stock), ours.engine.guard
    config = guard._config
    changes = {
        "the machine slows": lambda: setattr(ours.clock, "cost", REFERENCE.cost.scaled(2)),
        "a knob changes": lambda: guard._run(replace(config, target_ttft_ms=60_000)),
        "to stock": lambda: guard._run(None),
        "from stock": lambda: guard._run(config),
    }
    rows += [row(f"Longest, {name}", stock_s, longest_s(ours, c)) for name, c in changes.items()]
    ours.engine.add("flex", [1] * 200, 10_000, extra_args={"service_tier": "flex"})
    rows.insert(1, mean_row("one flex request", ours, stock))
    targeted = warmed_up(ADAPTIVE, target_itl_ms=500, target_ttft_ms=600_000)
    rows.insert(2, mean_row("targets on all", targeted, stock))
    return format_table(["schedule()", "Stock, us", "adaptive, us", "Ratio"], rows)


def lost_throughput() -> str:
    """The device's time is modelled. The scheduler's is measured, and added to the host's."""
    from patcher.lab.sim.run import Simulation

    trace = load_trace("poisson:rate=1,prompt=820-1020,output=100-130,requests=800").paced(192)
    rows = []
    for name, knobs in (("Stock", {}), ("adaptive", {"prefill_policy": "adaptive"})):
        seconds = []
        for share in (0, 1):
            machine = replace(SMALL, effects=Effects(scheduler_cpu=share))
            job = Job(trace, machine, {"async_scheduling": True} | knobs, patched=True)
            results = Simulation(job, shortcuts=False).run().results
            seconds.append(max(result.finish_s or 0 for result in results))
        rows.append([name, *(f"{s:.2f}" for s in seconds), f"{1 - seconds[0] / seconds[1]:.1%}"])
    header = ["A 1.5B model, 192 clients", "Total, s", "With its CPU time", "Throughput lost"]
    return format_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", default="0.36.0")
    version = parser.parse_args().version
    activate(patched_tree(stock_tree(version)))
    gc.disable()
    print(f"vLLM {version}", crowd_table(version), lost_throughput(), sep="\n\n")


if __name__ == "__main__":
    main()
