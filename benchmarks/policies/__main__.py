import argparse
import sys
from pathlib import Path

from benchmarks import policies
from benchmarks.simulator_speed import MOONCAKE, TRACES
from patcher.errors import UserError
from patcher.sim.simulator import Simulator

from .runner import Runner
from .sections import SECTIONS, rate_curves


def plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, curve), colour in zip(
        curves.items(), ("#999999", "#e69f00", "#0072b2"), strict=True
    ):
        axes.plot(*zip(*curve, strict=True), marker="o", label=name, color=colour)
    axes.axhline(90, color="black", linewidth=0.6, linestyle=":")
    axes.set(xlabel="Requests per second", ylabel="Good requests, %", ylim=(0, 102), xlim=(0, None))
    axes.set_title("Mooncake conversation trace on vLLM's scheduler (modelled time)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=policies.__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--traces", type=Path, default=TRACES, help=f"the folder with {MOONCAKE}")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the rates section")
    args = parser.parse_args()
    print("Times are modelled: vLLM 0.35.0's own scheduler, on the reference cost model.")
    with Simulator("0.35.0") as simulator:
        runner = Runner(simulator)
        for name in args.only:
            for table in SECTIONS[name](runner, args.traces):
                print("", table, sep="\n", flush=True)
        if args.plot:
            plot(rate_curves(runner, args.traces), args.plot)


try:
    main()
except UserError as error:
    sys.exit(str(error))
