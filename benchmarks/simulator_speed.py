"""Modelled seconds per wall second, after start-up."""

import argparse
import time
from pathlib import Path

from patcher.knobs.resolve import resolve
from patcher.report.text import format_table
from patcher.sim.cost import REFERENCE
from patcher.sim.job import job_for
from patcher.sim.simulator import Simulator
from patcher.workload import load_trace

TRACES = Path(__file__).parents[2] / "shared/data/traces"
MOONCAKE = "mooncake_conversation_trace.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, default=TRACES, help=f"the folder with {MOONCAKE}")
    parser.add_argument("--profiles", nargs="+", default=["stock", "trace-round1", "adaptive"])
    args = parser.parse_args()
    trace = load_trace(str(args.traces / MOONCAKE))
    rows = []
    with Simulator("0.35.0", workers=1) as simulator:
        for profile in args.profiles:
            settings = resolve({}, {}, profile)
            simulator.run_all([job_for(trace.select(0, 1), REFERENCE, settings)])
            start = time.perf_counter()
            [run] = simulator.run_all([job_for(trace, REFERENCE, settings)])
            wall_s = time.perf_counter() - start
            modelled_s = max(result.finish_s or 0 for result in run.results)
            figures = (
                wall_s,
                modelled_s,
                modelled_s / wall_s,
                trace.requests[-1].arrival_s / wall_s,
            )
            rows.append([profile, *(f"{figure:,.0f}" for figure in figures)])
    header = ["Profile", "Wall, s", "Modelled, s", "x modelled time", "x the trace's span"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
