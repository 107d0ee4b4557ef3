"""The scheduler's CPU time on the closed loops of agents, beside stock's in the same run."""

import argparse
import gc
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.data import TRACES
from benchmarks.quality.policies.agents import RECORDED, holding_for, session_cases
from benchmarks.quality.policies.runner import Case
from benchmarks.quality.policies.settings import DEFAULTS, Setting
from benchmarks.speed.scheduler import Stopwatch
from benchmarks.stock import stock_arguments
from patcher.lab.engine.activate import activate
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.lab.report.text import format_table

VERSION = "0.35.0"


class Cost(NamedTuple):
    schedule_s: float  # For each step.
    whole_s: float  # With the adding of requests and `update_from_output`.
    turn_s: float  # All of that, for each turn that finished.


def cost(case: Case, setting: Setting, seconds: float) -> Cost:
    from patcher.lab.sim.run import Simulation

    job = replace(case.job(setting), trace=replace(case.trace, time_limit_s=seconds))
    if not setting.patched:
        job = replace(job, arguments={**job.arguments, **stock_arguments(VERSION, True)})
    gc.collect()
    simulation = Simulation(job, shortcuts=False)
    [engine] = simulation.engines
    spent = Stopwatch(engine.scheduler).spent
    run = simulation.run()
    whole_s, turns = sum(spent.values()), sum(result.cut_off_s is None for result in run.results)
    return Cost(spent["schedule"] / run.steps, whole_s / run.steps, whole_s / turns)


def row(case: Case, seconds: float) -> list[str]:
    stock, ours = (cost(case, setting, seconds) for setting in (DEFAULTS, holding_for(case)))
    micros = (f"{side.schedule_s * 1e6:.0f}" for side in (stock, ours))
    ratios = (f"{mine / other:.2f}" for mine, other in zip(ours, stock, strict=True))
    return [case.name, *micros, *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, default=TRACES, help=f"the folder with {RECORDED}")
    parser.add_argument("--seconds", type=float, default=600, help="of modelled time, for each run")
    args = parser.parse_args()
    cases = session_cases(args.traces)
    activate(patched_tree(stock_tree(VERSION)))
    gc.disable()
    header = ["Workload", "Stock, us", "agents, us", "Ratio", "With adds and updates", "For a turn"]
    print(f"vLLM {VERSION}, CPU per step in schedule()", end="\n\n")
    print(format_table(header, [row(case, args.seconds) for case in cases]))


if __name__ == "__main__":
    main()
