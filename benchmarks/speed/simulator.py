"""CPU time of a simulation, with and without its shortcuts, after start-up."""

import argparse
import gc
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.data import MOONCAKE, TRACES
from benchmarks.stock import stock_arguments
from patcher.lab.engine.activate import activate
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.lab.report.text import format_table
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.job import Job, Run, job_for
from patcher.lab.workload import load_trace
from patcher.serve.knobs.resolve import resolve

VERSION = "0.35.0"


def timed(job: Job, shortcuts: bool = True) -> tuple[float, Run]:
    from patcher.lab.sim.run import Simulation

    simulation = Simulation(job, shortcuts)
    gc.collect()
    start = time.process_time()
    run = simulation.run()
    return time.process_time() - start, run


def row(job: Job) -> list[str]:
    (plain_s, plain), (usual_s, usual) = timed(job, shortcuts=False), timed(job)
    rough_s = timed(replace(job, rough=True))[0] if job.patched else usual_s
    modelled_s = max(result.finish_s or 0 for result in usual.results)
    return [
        f"{usual_s:.1f}",
        f"{modelled_s / usual_s:,.0f}",
        *(f"{plain_s / seconds:.1f}" for seconds in (usual_s, rough_s)),
        "yes" if usual == plain else "no",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, default=TRACES, help=f"the folder with {MOONCAKE}")
    parser.add_argument("--profiles", nargs="+", default=["stock", "trace-round1", "adaptive"])
    parser.add_argument("--limit", type=int, default=400, help="requests (default: %(default)s)")
    args = parser.parse_args()
    trace = load_trace(str(args.traces / MOONCAKE)).select(0, args.limit).scale_time(3.2)
    activate(patched_tree(stock_tree(VERSION)))
    gc.disable()
    rows = []
    for profile in args.profiles:
        job = job_for(trace, REFERENCE, resolve({}, {}, profile))
        if not job.patched:
            job = replace(job, arguments=dict(job.arguments) | stock_arguments(VERSION, True))
        rows.append([profile, *row(job)])
    header = ["Profile", "CPU, s", "x modelled time", "x no shortcuts", "Rough, x", "Same results"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
