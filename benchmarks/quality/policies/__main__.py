import argparse
import sys
from pathlib import Path

from benchmarks.data import MOONCAKE, TRACES
from benchmarks.quality import policies
from patcher.errors import UserError
from patcher.lab.sim.simulator import Simulator

from .agents import held_out, other_traffic, sessions
from .classes import flex, overload
from .curves import REPORTED_SEED, curves
from .rates import plot, rates
from .runner import Runner
from .sections import further_cases, headline, hybrid
from .tenants import tenants

SECTIONS = {
    "headline": headline,
    "hybrid": hybrid,
    "further": further_cases,
    "rates": rates,
    "sessions": sessions,
    "held-out-sessions": held_out,
    "no-sessions": other_traffic,
    "flex": flex,
    "overload": overload,
}


def main() -> None:
    names = [*SECTIONS, "curves", "tenants"]
    parser = argparse.ArgumentParser(description=policies.__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--traces", type=Path, default=TRACES, help=f"the folder with {MOONCAKE}")
    parser.add_argument(
        "--steps", type=Path, default=TRACES.parent / "steps", help="the folder with the curves"
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=REPORTED_SEED,
        help=f"for curves and tenants (default: {REPORTED_SEED}; develop on seeds below 3000)",
    )
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the rates section")
    parser.add_argument("--workers", type=int)
    less = parser.add_mutually_exclusive_group()
    for flag, effort, meaning in (
        ("--no-search", "start", "try stock only where each search would start"),
        ("--ours", "defaults", "run our policies beside stock's defaults alone"),
    ):
        less.add_argument(flag, dest="effort", action="store_const", const=effort, help=meaning)
    args = parser.parse_args()
    if args.plot and args.effort == "defaults":
        parser.error("--plot draws best stock, which --ours leaves out")
    print("Times are modelled: vLLM 0.35.0's own scheduler, on the reference or a named machine.")
    with Simulator("0.35.0", args.workers) as simulator:
        runner = Runner(simulator, args.effort or "search")
        for name in args.only:
            if name == "curves":
                tables = curves(runner, args.steps, args.seed)
            elif name == "tenants":
                tables = tenants(runner, args.seed)
            else:
                tables = SECTIONS[name](runner, args.traces)
            for table in tables:
                print("", table, sep="\n", flush=True)
        if args.plot:
            plot(runner, args.traces, args.plot)


try:
    main()
except UserError as error:
    sys.exit(str(error))
