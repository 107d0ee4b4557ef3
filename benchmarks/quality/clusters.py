"""Data-parallel ranks of an MoE model, and a prefill node, beside stock."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.data import MOONCAKE, TRACES
from benchmarks.quality.policies import sections
from benchmarks.quality.policies.curves import LOAD, REPORTED_SEED
from benchmarks.quality.policies.runner import Case, Runner, good
from benchmarks.quality.policies.sections import GOOD, METRICS, at_load, best, number
from benchmarks.quality.policies.settings import (
    ADAPTIVE,
    DEFAULTS,
    TARGET_MS,
    Setting,
    stock,
    with_target,
)
from benchmarks.quality.regret.bound import Times, beside_stock, shares_of_bound
from patcher.lab.report.text import format_table
from patcher.lab.results import Summary
from patcher.lab.sim.cost import SMOOTH
from patcher.lab.sim.job import Job
from patcher.lab.sim.machines import find_machine
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Trace, load_trace

RANKS, CURVE, SHORT_PROMPT = 8, "h100_qwen3-30b-a3b.json", 2000
_BOUNDED = (sections.TOTAL, sections.REQUEST_TIME, sections.MEAN_TTFT, sections.WORST_TTFT)


@dataclass(frozen=True)
class OnRanks(Case):
    def job(self, setting: Setting) -> Job:
        return replace(super().job(setting), lock_step_ranks=RANKS)


def held(setting: Setting, weight: float = 1.0) -> Setting:
    hold = (("enable_prefill_hold", True), ("prefill_hold_ttft_weight", weight))
    return Setting(f"{setting.name}, hold {weight:g}", setting.arguments + hold)


RIVALS = (
    stock(1024),
    stock(2048, 512),
    *(held(stock(budget)) for budget in (1024, 2048, 8192)),
    *(held(stock(8192, threshold), weight) for threshold in (1024, 2048) for weight in (1, 4)),
)
OURS = (ADAPTIVE, with_target("adaptive", TARGET_MS), with_target("adaptive", 2 * TARGET_MS))


def on_ranks(runner: Runner, case: Case, load: float) -> str:
    case = replace(case, trace=at_load(runner, case, load))
    runs = runner.run(case, [DEFAULTS, *OURS, *RIVALS])

    def times(summary: Summary) -> Times:
        return Times(*(METRICS[metric](summary) for metric in _BOUNDED))

    def share_of_bound(setting: Setting) -> str:
        ours, usual = times(runs[setting]), times(runs[DEFAULTS])
        return f"{max(shares_of_bound(ours, usual, has_target=setting != ADAPTIVE).values()):.2f}"

    metrics, winner = (GOOD, sections.ITL, *_BOUNDED), best(runs, GOOD)[1]
    rows = [
        [
            setting.name
            if setting.patched
            else f"stock {setting.name}{' *' * (setting == winner)}",
            *(number(METRICS[metric](summary)) for metric in metrics),
            share_of_bound(setting) if setting.patched else "",
        ]
        for setting, summary in runs.items()
    ]
    return format_table([f"{case.name}, {RANKS} ranks", *metrics, "Share of bound"], rows)


def on_a_prefill_node(simulator: Simulator, trace: Trace) -> str:
    """A router asks such a node for one token."""
    trace = replace(trace, requests=[each._replace(output_tokens=1) for each in trace.requests])
    paced, at_once = (
        simulator.run_all(beside_stock(each, SMOOTH, async_scheduling=True))
        for each in (trace, trace.scale_time(0))
    )
    rows = []
    for name, run, busy in zip(("stock", "adaptive"), paced, at_once, strict=True):
        short, long = (
            [r.ttft_ms / 1000 for r in run.results if (r.prompt_tokens < SHORT_PROMPT) == is_short]
            for is_short in (True, False)
        )
        figures = (
            sum(short) / len(short),
            sum(long) / len(long),
            max(r.finish_s for r in busy.results),
        )
        rows.append([name, *map(number, figures)])
    return format_table(["Prefill node", "Short TTFT, s", "Long TTFT, s", "All at once, s"], rows)


def main() -> None:
    names = ["mooncake", "mixed", "prefill-node"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--data", type=Path, default=TRACES.parent, help="has traces/ and steps/")
    parser.add_argument("--seed", type=int, default=REPORTED_SEED, help="of the mixed lengths")
    parser.add_argument("--skip", type=int, default=8000, help="Mooncake's first request")
    parser.add_argument("--load", type=float, default=LOAD, help="a share of stock's capacity")
    args = parser.parse_args()
    print("Times are modelled, on vLLM 0.36.0's own scheduler. * marks the stock with most good.")
    with Simulator("0.36.0") as simulator:
        for name in args.only:
            trace = load_trace("mixed", seed=args.seed)
            if name == "mooncake":
                trace = load_trace(str(args.data / "traces" / MOONCAKE)).select(args.skip, 400)
            if name == "prefill-node":
                table = on_a_prefill_node(simulator, trace)
            else:
                machine = find_machine(str(args.data / "steps" / CURVE))
                case = OnRanks(name, trace, good(TARGET_MS), machine)
                table = on_ranks(Runner(simulator), case, args.load)
            print("", table, sep="\n", flush=True)


if __name__ == "__main__":
    main()
