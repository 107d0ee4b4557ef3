"""Where `adaptive` wins, ties and loses: the picture that opens docs/benchmarks.md.

Run from the checkout: python -m benchmarks.quality.overview
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace

from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.data import TRACES
from benchmarks.quality.policies.curves import LOAD, REPORTED_SEED
from benchmarks.quality.policies.runner import Case, Runner, good
from benchmarks.quality.policies.sections import (
    ITL,
    MEAN_TTFT,
    METRICS,
    REQUEST_TIME,
    WORST_TTFT,
    at_load,
    best,
    mooncake,
)
from benchmarks.quality.policies.settings import ADAPTIVE, DEFAULTS, TARGET_MS, stock
from patcher.errors import UserError
from patcher.lab.report.text import format_table
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.machines import find_machine
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Trace, load_trace

SHOWN = (REQUEST_TIME, MEAN_TTFT, ITL, WORST_TTFT)
RIVALS = (stock(512), stock(2048), stock(2048, 64, "adaptive T"), stock(8192, 256, "adaptive T"))
# Further into the traces than anything that `adaptive` was developed on.
MOONCAKE_FROM, AZURE_FROM = 10_000, 12_000
LIGHT_LOAD, CLIENTS = 0.3, 16
# A ratio this near to 1 is a tie.
TIE = 0.05
OUTCOMES = {"wins": "#9ecae1", "ties": "#eeeeee", "loses": "#fdae6b"}
Ratios = dict[str, list[float]]


def cases(runner: Runner) -> Iterator[Case]:
    mixed = load_trace("mixed", seed=REPORTED_SEED)
    chat = load_trace(str(TRACES / "azure_llm_2023_conv.csv")).select(AZURE_FROM, 400)
    alike = load_trace("poisson:rate=1,prompt=8000,output=200,requests=200", seed=REPORTED_SEED)
    experts = find_machine(str(TRACES.parent / "steps/h100_qwen3-30b-a3b.json"))
    experts = replace(experts, cost=replace(experts.cost, launch_ms=REFERENCE.cost.launch_ms))

    def case(name: str, trace: Trace, load: float | None = LOAD, machine=REFERENCE) -> Case:
        unpaced = Case(name, trace, good(TARGET_MS), machine)
        return replace(unpaced, trace=at_load(runner, unpaced, load)) if load else unpaced

    yield case("Long prompts among short", mixed)
    yield case("The same, light load", mixed, LIGHT_LOAD)
    yield case(f"The same, {CLIENTS} clients", mixed.paced(CLIENTS), None)
    yield case("The same, MoE model", mixed, machine=experts)
    yield case("Mooncake's conversations", mooncake(TRACES, MOONCAKE_FROM))
    yield case("Azure's short chats", chat)
    yield case("Prompts of one length", alike)


def measure(runner: Runner) -> dict[str, Ratios]:
    """Tuned stock is one setting for each case: the one with the least mean request time."""
    against: dict[str, Ratios] = {"Against stock's defaults": {}, "Against tuned stock": {}}
    for case in cases(runner):
        runs = runner.run(case, [DEFAULTS, ADAPTIVE, *RIVALS])
        tuned = best(runs, REQUEST_TIME)[1]
        print(f"{case.name}: tuned stock is {tuned.name}", flush=True)
        for ratios, rival in zip(against.values(), (DEFAULTS, tuned), strict=True):
            ratios[case.name] = [
                METRICS[m](runs[ADAPTIVE]) / METRICS[m](runs[rival]) for m in SHOWN
            ]
    return against


def draw(axes: Axes, title: str, ratios: Ratios) -> None:
    outcomes = [[(r >= 1 - TIE) + (r > 1 + TIE) for r in row] for row in ratios.values()]
    colours = ListedColormap(list(OUTCOMES.values()))
    axes.pcolormesh(outcomes, cmap=colours, vmin=0, vmax=2, edgecolors="white", shading="flat")
    for y, row in enumerate(ratios.values()):
        for x, ratio in enumerate(row):
            axes.text(x + 0.5, y + 0.5, f"{ratio:.2f}", ha="center", va="center")
    names = [metric.partition(",")[0].replace(" ", "\n", 1) for metric in SHOWN]
    axes.set_xticks([x + 0.5 for x in range(len(names))], names)
    axes.set_yticks([y + 0.5 for y in range(len(ratios))], list(ratios))
    axes.set(title=title, ylim=(len(ratios), 0), frame_on=False)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", default="docs/images/overview.png")
    output = parser.parse_args().output
    with Simulator("0.35.0") as simulator:
        against = measure(Runner(simulator))
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle("adaptive's modelled times as multiples of stock's; lower is better")
    for axes, (title, ratios) in zip(
        figure.subplots(1, 2, sharey=True), against.items(), strict=True
    ):
        draw(axes, title, ratios)
        rows = [[name, *(f"{ratio:.2f}" for ratio in row)] for name, row in ratios.items()]
        print("", format_table([title, *SHOWN], rows), sep="\n")
    keys = [Patch(color=colour, label=f"adaptive {word}") for word, colour in OUTCOMES.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(output, dpi=130)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
