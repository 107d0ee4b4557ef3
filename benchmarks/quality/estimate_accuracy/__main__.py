"""From the repository root: python -m benchmarks.quality.estimate_accuracy [PART ...]"""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from random import Random

import numpy as np
from scipy.optimize import least_squares

from benchmarks.quality.estimate_accuracy.closed_loop import by_formula, by_simulator
from benchmarks.quality.estimate_accuracy.runs import MeasuredRun, read_runs
from patcher.lab.report.text import format_table
from patcher.lab.sim.estimate.accuracy import FITTED, Efficiency
from patcher.lab.sim.simulator import Simulator

# Rules of thumb, so that no fit starts from what its left-out runs taught another.
START = Efficiency(0.8, 0.6, 0.6, 0.7, 20, 5, 20, 4, 10, 20)
WEIGHTS = (0.5, 1)  # TTFT depends more on the settings that were not recorded.
OUTLIER = 0.05
HEADER = ["runs", "TPOT median", "p90", "signed", "TTFT median", "p90", "signed"]


def ratios(runs: Sequence[MeasuredRun], reached: Efficiency) -> np.ndarray:
    """Modelled over measured TTFT and TPOT, a row for each run."""
    costs = {estimate: estimate.cost(reached) for estimate in {run.estimate for run in runs}}
    modelled = np.array([by_formula(run, costs[run.estimate]) for run in runs])
    return modelled / [(run.ttft_s, run.tpot_s) for run in runs]


def fit(runs: Sequence[MeasuredRun]) -> Efficiency:
    def at(point: np.ndarray) -> Efficiency:
        return Efficiency(*np.exp(point).tolist())

    def residuals(point: np.ndarray) -> np.ndarray:
        return (np.log(ratios(runs, at(point))) * WEIGHTS).ravel()

    start = np.log(astuple(START))
    return at(least_squares(residuals, start, loss="soft_l1", f_scale=OUTLIER, ftol=1e-5).x)


def errors(found: np.ndarray) -> list[str]:
    cells = [str(len(found))]
    for error in (found - 1).T[::-1]:
        cells += [f"{each:.1%}" for each in np.percentile(abs(error), [50, 90])]
        cells.append(f"{np.median(error):+.0%}")
    return cells


def by_pair(runs: Sequence[MeasuredRun]) -> dict[str, list[MeasuredRun]]:
    return {p: [r for r in runs if r.pair == p] for p in sorted({run.pair for run in runs})}


def print_by_pair(title: str, found: dict[str, np.ndarray]) -> None:
    found = found | {"all": np.concatenate(list(found.values()))}
    table = [[pair, *errors(each)] for pair, each in found.items()]
    print("", format_table([title, *HEADER], table), sep="\n")


def shipped(runs: Sequence[MeasuredRun]) -> None:
    print_by_pair("as shipped", {p: ratios(own, FITTED) for p, own in by_pair(runs).items()})


def refit(runs: Sequence[MeasuredRun]) -> None:
    fitted = asdict(fit(runs))
    table = [[name, f"{fitted[name]:.3g}", f"{own:g}"] for name, own in asdict(FITTED).items()]
    print("", format_table(["coefficient", "fitted now", "shipped"], table), sep="\n")


def leave_out(runs: Sequence[MeasuredRun]) -> None:
    found = {
        pair: ratios(own, fit([run for run in runs if run.pair != pair]))
        for pair, own in by_pair(runs).items()
    }
    print_by_pair("left out", found)


def cross_check(runs: Sequence[MeasuredRun]) -> None:
    """One run of each pair, drawn from those that simulate in seconds."""
    random, table, found = Random(0), [], []
    with Simulator(workers=1) as simulator:
        for own in by_pair(runs).values():
            run = random.choice([r for r in own if r.output_tokens <= 1024 and r.clients <= 64])
            cost = run.estimate.cost()
            measured = (run.ttft_s, run.tpot_s)
            three = np.array([measured, by_formula(run, cost), by_simulator(run, cost, simulator)])
            table.append([run.title, *(f"{seconds * 1e3:.1f}" for seconds in three.T.ravel())])
            found.append([three[1] / three[2], three[1] / three[0], three[2] / three[0]])
    sources = ["formula", "simulated"]
    print("", format_table(["ms", "TTFT", *sources, "TPOT", *sources], table), sep="\n")
    titles = ("formula against simulated", "formula against measured", "simulated against measured")
    table = [[t, *errors(x)] for t, x in zip(titles, np.swapaxes(found, 0, 1), strict=True)]
    print("", format_table(["", *HEADER], table), sep="\n")


def main() -> None:
    parts = {"fit": refit, "shipped": shipped, "leave-out": leave_out, "cross-check": cross_check}
    data = Path("../shared/data")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--runs", type=Path, default=data / "measured/aiconfigurator_vllm_runs.csv")
    parser.add_argument("--models", type=Path, default=data / "models")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not args.runs.is_file():
        parser.error(f"{args.runs} is missing; docs/benchmarks.md names the data's source")
    runs = read_runs(args.runs, args.models)
    for part in args.parts or parts:
        parts[part](runs)


if __name__ == "__main__":
    main()
