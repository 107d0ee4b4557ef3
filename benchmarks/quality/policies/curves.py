"""Mixed lengths on measured step times, at a steady rate and from a fixed number of clients."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from patcher.lab.sim.machines import find_machine
from patcher.lab.workload import load_trace

from .runner import Case, Runner, good
from .sections import ITL, MEAN_TTFT, METRICS, REQUEST_TIME, at_load, best, number
from .settings import DEFAULTS, TARGET_MS, stock, without_and_with_target

CURVES = ("h100_llama-3.1-8b", "rtxpro6000_qwen3-32b", "h100_qwen3-30b-a3b")
REPORTED_SEED = 5000
LOAD, CLIENTS = 0.8, 16
RIVALS = (
    *(stock(budget) for budget in (512, 2048)),
    *(stock(budget, 256, "adaptive T") for budget in (512, 1024, 2048, 8192)),
)


def curves(runner: Runner, steps: Path, seed: int) -> Iterator[str]:
    ours, mixed = without_and_with_target("adaptive"), load_trace("mixed", seed=seed)
    machines = [find_machine(str(steps / f"{name}.json")) for name in CURVES]
    for machine in machines:
        base = Case(machine.name, mixed, good(TARGET_MS), machine)
        traffic = {
            f"{LOAD:.0%} load": at_load(runner, base, LOAD),
            f"{CLIENTS} clients": mixed.paced(CLIENTS),
        }
        rows = []
        for name, trace in traffic.items():
            runs = runner.run(replace(base, trace=trace), [DEFAULTS, *runner.rivals(RIVALS), *ours])
            for metric in (REQUEST_TIME, MEAN_TTFT, ITL):
                read, (least, winner) = METRICS[metric], best(runs, metric)
                usual = read(runs[DEFAULTS])
                figures = (*(read(runs[setting]) for setting in ours), least)
                multiples = (f"{figure / usual:.2f} x" for figure in figures)
                rows.append([f"{name}: {metric}", number(usual), *multiples, winner.name])
        header = [f"{machine.name}, seed {seed}", "stock defaults", *(s.name for s in ours)]
        yield runner.table([*header, "best stock", "Best stock's setting"], rows)
