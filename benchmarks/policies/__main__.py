import argparse
import sys
from pathlib import Path

from benchmarks import policies
from benchmarks.simulator_speed import MOONCAKE, TRACES
from patcher.errors import UserError
from patcher.sim.simulator import Simulator

from .agents import held_out, other_traffic, sessions
from .classes import flex, overload
from .rates import plot, rates
from .runner import Runner
from .sections import further_cases, headline, hybrid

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
    parser = argparse.ArgumentParser(description=policies.__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--traces", type=Path, default=TRACES, help=f"the folder with {MOONCAKE}")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the rates section")
    parser.add_argument("--workers", type=int)
    parser.add_argument(
        "--no-search", action="store_true", help="try stock only where each search would start"
    )
    args = parser.parse_args()
    print("Times are modelled: vLLM 0.35.0's own scheduler, on the reference cost model.")
    with Simulator("0.35.0", args.workers) as simulator:
        runner = Runner(simulator, searches=not args.no_search)
        for name in args.only:
            for table in SECTIONS[name](runner, args.traces):
                print("", table, sep="\n", flush=True)
        if args.plot:
            plot(runner, args.traces, args.plot)


try:
    main()
except UserError as error:
    sys.exit(str(error))
