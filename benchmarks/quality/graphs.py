"""`adaptive` beside stock where a step's time jumps beyond the largest CUDA graph.

Times are modelled, and the launch times are assumptions. Run: python -m benchmarks.quality.graphs
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.data import TRACES
from benchmarks.quality.regret.bound import Pair, Times, beside_stock, times_of
from benchmarks.quality.regret.draws import UNEVEN
from benchmarks.quality.remembered import Remembered
from patcher.errors import UserError
from patcher.lab.engine.shape import ModelShape
from patcher.lab.report.text import format_table
from patcher.lab.sim.cost import CostModel, Machine
from patcher.lab.sim.machines import find_machine
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Trace, load_trace

# About a 1.5B model on an H100.
SMALL = Machine("Small", CostModel(0.6, 1.6, 4.6, 0.25, 10), ModelShape(kv_tokens=2_000_000))
LARGEST_GRAPH, REQUESTS, REPORTED_SEED = 512, 250, 7000
SHOWN = ("mean_request_s", "mean_ttft_s", "p99_itl_s", "total_s")


def on_a_gpu(machine: Machine, launch_ms: float) -> Machine:
    cost = replace(machine.cost, launch_ms=launch_ms)
    shape = replace(machine.shape, block_size=128, max_model_len=65_536)
    return replace(machine, cost=cost, shape=shape, effects=UNEVEN)


def mixed(rate: float, seed: int) -> Trace:
    return load_trace("mixed", seed=seed).select(0, REQUESTS).scale_time(3 / rate)


def chat_clients(seed: int) -> Trace:
    chat = load_trace("poisson:rate=1,prompt=820-1020,output=100-130,requests=800", seed=seed)
    return chat.paced(192)


def cases(steps: Path, seed: int) -> Iterator[tuple[str, Pair]]:
    dense = replace(find_machine(str(steps / "h100_llama-3.1-8b.json")), name="Llama-3.1-8B")
    experts = replace(find_machine(str(steps / "h100_qwen3-30b-a3b.json")), name="Qwen3-30B-A3B")
    for machine, launch_ms, traffic, trace, target_ms in (
        (SMALL, 12, "mixed, 12/s", mixed(12, seed), None),
        (SMALL, 30, "mixed, 7/s", mixed(7, seed), None),
        (SMALL, 30, "192 clients", chat_clients(seed), None),
        (dense, 30, "mixed, 1.8/s", mixed(1.8, seed), None),
        (dense, 40, "mixed, 1.8/s, target 30 ms", mixed(1.8, seed), 30),
        (experts, 30, "mixed, 1.8/s", mixed(1.8, seed), None),
        (experts, 60, "mixed, 1.8/s", mixed(1.8, seed), None),
        (experts, 30, "16 clients", mixed(1, seed).paced(16), None),
    ):
        pair = beside_stock(
            trace, on_a_gpu(machine, launch_ms), target_itl_ms=target_ms, async_scheduling=True
        )
        yield f"{machine.name}, {launch_ms} ms: {traffic}", pair


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=Path, default=TRACES.parent / "steps")
    parser.add_argument("--seed", type=int, default=REPORTED_SEED, help="develop below 3000")
    args = parser.parse_args()
    pairs = dict(cases(args.steps, args.seed))
    in_graphs = {"max_num_batched_tokens": LARGEST_GRAPH}
    jobs = [
        job
        for stock, ours in pairs.values()
        for job in (stock, replace(stock, arguments={**stock.arguments, **in_graphs}), ours)
    ]
    with Simulator("0.35.0") as simulator:
        read = Remembered(simulator).read(
            jobs, lambda run: times_of(run.results), repr(Times._fields)
        )
        times = (Times(*each) for each in read)
        rows = []
        for name in pairs:
            stock = next(times)
            rows.append([name, _multiples(next(times), stock), _multiples(next(times), stock)])
    print("Modelled mean request time, mean TTFT, p99 ITL and total time, as multiples of stock's.")
    header = ["Machine, launch: traffic", f"Stock, budget {LARGEST_GRAPH}", "adaptive"]
    print(format_table(header, rows))


def _multiples(times: Times, stock: Times) -> str:
    return ", ".join(f"{getattr(times, name) / getattr(stock, name):.2f}" for name in SHOWN)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
