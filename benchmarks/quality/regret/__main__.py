"""`adaptive` beside stock on random machines and workloads. Times are modelled."""

import argparse
import sys
from dataclasses import asdict, replace
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from benchmarks.quality.regret.bound import Times, shares_of_bound, times_of
from benchmarks.quality.regret.draws import (
    SetUp,
    draw,
    draw_drafts,
    draw_mixed,
    draw_smooth,
    jobs_for,
)
from benchmarks.quality.remembered import Remembered
from patcher.errors import UserError
from patcher.lab.report.text import format_table
from patcher.lab.sim.job import Job, Run
from patcher.lab.sim.simulator import Simulator

NAMES = {
    "total_s": "Total time",
    "mean_request_s": "Mean request time",
    "mean_ttft_s": "Mean TTFT",
    "worst_ttft_s": "Worst TTFT",
    "p99_itl_s": "p99 ITL",
}
PERCENTILES = {"Least": 0, "p10": 10, "Median": 50, "p90": 90, "p99": 99, "Most": 100}
TARGETS_MS = {"none": None, "50": 50}
DRAWS = {"any": draw, "mixed": draw_mixed, "drafts": draw_drafts, "smooth": draw_smooth}
LEAST_INSIDE_PERCENT, MOST_SHARE = 98, 1.15


class Outcome(NamedTuple):
    set_up: SetUp
    target_ms: float | None
    stock: Times
    ours: Times

    @property
    def shares(self) -> dict[str, float]:
        has_target, fixed = self.target_ms is not None, self.set_up.clients is not None
        return shares_of_bound(self.ours, self.stock, has_target=has_target, fixed_clients=fixed)

    @property
    def share(self) -> float:
        return max(self.shares.values())


def _read(run: Run) -> Times:
    return times_of(run.results)


def _title(target_ms: float | None) -> str:
    return "no target" if target_ms is None else f"a target of {target_ms:g} ms"


def measure(
    remembered: Remembered, set_ups: list[SetUp], targets_ms: list[int | None]
) -> list[Outcome]:
    jobs: list[Job] = []
    for set_up in set_ups:
        pairs = [jobs_for(set_up, target_ms) for target_ms in targets_ms]
        jobs += [pairs[0].stock, *(pair.ours for pair in pairs)]
    times = (Times(*each) for each in remembered.read(jobs, _read, repr(Times._fields)))
    outcomes = []
    for set_up in set_ups:
        stock = next(times)
        for target_ms in targets_ms:
            outcomes.append(Outcome(set_up, target_ms, stock, next(times)))
            if (share := outcomes[-1].share) > 1:
                news = f"Seed {set_up.seed} reaches {share:.2f} x the bound"
                print(f"{news} with {_title(target_ms)}.", file=sys.stderr, flush=True)
    return outcomes


def distribution(outcomes: list[Outcome]) -> str:
    def row(name: str, values: list[float]) -> list[str]:
        found = np.percentile(values, list(PERCENTILES.values()), method="nearest")
        return [name, *(f"{value:.2f}" for value in (geometric_mean(values), *found))]

    rows = [
        row(f"{name}, x stock", [getattr(o.ours, key) / getattr(o.stock, key) for o in outcomes])
        for key, name in NAMES.items()
    ]
    rows.append(row("Share of the bound", [outcome.share for outcome in outcomes]))
    return format_table(["", "Geometric mean", *PERCENTILES], rows)


def stocks_settings(set_up: SetUp) -> list[Job]:
    """The first is the set-up's own. One has the largest graph as its budget."""
    own = jobs_for(set_up).stock
    least = max(set_up.hybrid_block or 0, set_up.sequences)
    sizes = {set_up.host.largest_graph if set_up.host else 512, 1024}
    changes = [{"max_num_batched_tokens": size} for size in sorted(sizes) if size >= least]
    changes.append({"long_prefill_token_threshold": set_up.hybrid_block or 256})
    return [own, *(replace(own, arguments={**own.arguments, **change}) for change in changes)]


def best_stock(remembered: Remembered, set_ups: list[SetUp]) -> str:
    """For each set-up, the setting with the least mean request time, chosen with hindsight."""
    settings = list(map(stocks_settings, set_ups))
    read = remembered.read((job for jobs in settings for job in jobs), _read, repr(Times._fields))
    ratios = []
    for jobs in settings:
        times = [Times(*next(read)) for _ in jobs]
        best = min(times, key=lambda each: each.mean_request_s)
        ratios.append([chosen / own for chosen, own in zip(best, times[0], strict=True)])
    means = [f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    return format_table(["x stock", *NAMES.values()], [["Best stock, geometric mean", *means]])


def worst_cases(outcomes: list[Outcome], count: int) -> str:
    worst = sorted(outcomes, key=lambda outcome: -outcome.share)[:count]
    rows = [
        [
            str(outcome.set_up.seed),
            f"{outcome.share:.2f}",
            NAMES[max(outcome.shares, key=outcome.shares.__getitem__)],
            *(f"{a:.2f} / {b:.2f}" for a, b in zip(outcome.ours, outcome.stock, strict=True)),
        ]
        for outcome in worst
    ]
    header = ["Seed", "Share of the bound", "On", *(f"{name}, s" for name in NAMES.values())]
    set_ups = (
        " ".join(f"{name}={value}" for name, value in asdict(o.set_up).items() if value)
        for o in worst
    )
    return "\n".join(["The worst, adaptive / stock:", format_table(header, rows), "", *set_ups])


def report(outcomes: list[Outcome], worst: int) -> bool:
    """Prints the outcomes of one target, and says whether they pass."""
    kept = sum(outcome.share <= 1 for outcome in outcomes)
    far = sum(outcome.share > MOST_SHARE for outcome in outcomes)
    passes = 100 * kept >= LEAST_INSIDE_PERCENT * len(outcomes) and not far
    verdict = (
        f"With {_title(outcomes[0].target_ms)}, {kept} of {len(outcomes)} set-ups keep the bound, "
        f"and {far} are over {MOST_SHARE} times it: {'pass' if passes else 'FAIL'}."
    )
    print("", verdict, "", distribution(outcomes), "", worst_cases(outcomes, worst), sep="\n")
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seeds",
        type=int,
        nargs=2,
        default=(7000, 7300),
        metavar=("FIRST", "END"),
        help="END is left out (default: 7000 7300; develop on seeds below 3000)",
    )
    parser.add_argument("--seed", type=int, help="one set-up alone")
    parser.add_argument("--target", choices=TARGETS_MS, help="only this one, in ms (default: both)")
    parser.add_argument("--worst", type=int, default=8, metavar="N", help="list the N worst")
    parser.add_argument(
        "--draw",
        choices=DRAWS,
        default="any",
        help="mixed: long prompts among short ones; drafts: those with speculative "
        "decoding; smooth: no CUDA graphs",
    )
    parser.add_argument("--best-stock", action="store_true", help="also try settings of stock")
    parser.add_argument("--vllm", default="0.35.0", metavar="VERSION")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    seeds = range(*args.seeds) if args.seed is None else range(args.seed, args.seed + 1)
    if not seeds:
        parser.error("--seeds needs FIRST below END")
    targets_ms = [ms for name, ms in TARGETS_MS.items() if args.target in (None, name)]
    set_ups = list(map(DRAWS[args.draw], seeds))
    with Simulator(args.vllm, args.workers) as simulator:
        remembered = Remembered(simulator)
        outcomes = measure(remembered, set_ups, targets_ms)
        rival = best_stock(remembered, set_ups) if args.best_stock else ""
    print(f"Times are modelled: vLLM {args.vllm}'s own scheduler, seeds {seeds[0]} to {seeds[-1]}.")
    verdicts = [report([o for o in outcomes if o.target_ms == ms], args.worst) for ms in targets_ms]
    if rival:
        print(f"\n{rival}")
    return int(not all(verdicts))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
