"""Draws the README's picture: one long prompt among short ones, under stock and `adaptive`.

Run from the checkout: python -m benchmarks.quality.picture
"""

import argparse
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.quality.policies.runner import Case, good
from benchmarks.quality.policies.settings import ADAPTIVE, DEFAULTS, TARGET_MS
from patcher.lab.results import RequestResult
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Request, Trace
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree

VLLM = "0.36.0"
SHORT_TOKENS, LONG_TOKENS, ANSWER_TOKENS = 500, 40_000, 60
SHORT_PROMPTS, GAP_S, LONG_ARRIVAL_S = 14, 0.25, 0.85
WAITING, ANSWERING = "#e69f00", "#0b5cad"


def traffic() -> Trace:
    arrivals = [(number * GAP_S, SHORT_TOKENS) for number in range(SHORT_PROMPTS)]
    prefixes = PrefixTree()
    requests = [
        Request(str(number), arrival_s, tokens, ANSWER_TOKENS, 0, prefixes.extend(ROOT, tokens))
        for number, (arrival_s, tokens) in enumerate(
            sorted([*arrivals, (LONG_ARRIVAL_S, LONG_TOKENS)])
        )
    ]
    return Trace("picture", "generated", requests, prefixes, synthetic=True)


def draw(axes: Axes, name: str, results: list[RequestResult]) -> None:
    waits = [result.ttft_ms / 1000 for result in results]
    axes.barh(range(len(results)), waits, 0.7, [r.arrival_s for r in results], color=WAITING)
    tokens = [list(accumulate(r.gaps_s, initial=r.first_token_s)) for r in results]
    axes.eventplot(tokens, colors=ANSWERING, linelengths=0.7, linewidths=0.8)
    long = [result.prompt_tokens for result in results].index(LONG_TOKENS)
    label = f" {LONG_TOKENS:,} tokens: waits {waits.pop(long):.1f} s"
    axes.text(LONG_ARRIVAL_S, long, label, va="center_baseline", fontsize=8, fontweight="bold")
    pause_ms = 1000 * max(max(result.gaps_s) for result in results)
    axes.set_title(
        f"{name}\nshort prompts wait up to {max(waits):.2f} s; longest pause {pause_ms:.0f} ms",
        loc="left",
        fontsize=11,
    )
    axes.set(xlabel="Seconds (modelled: an 8B model on an H100)", yticks=[])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.spines[["top", "right", "left"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", default="docs/images/timeline.png")
    output = parser.parse_args().output
    case = Case("picture", traffic(), good(TARGET_MS))
    with Simulator(VLLM, workers=1) as simulator:
        stock, adaptive = simulator.run_all(map(case.job, (DEFAULTS, ADAPTIVE)))
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    draw(left, "Stock vLLM, with its defaults", stock.results)
    draw(right, "adaptive", adaptive.results)
    left.set_ylabel("One request a row")
    keys = {"waiting for the first token": WAITING, "the answer, one line a token": ANSWERING}
    handles = [Patch(color=colour, label=label) for label, colour in keys.items()]
    right.legend(handles=handles, loc="upper right", frameon=False, fontsize=9)
    figure.savefig(output, dpi=160)


if __name__ == "__main__":
    main()
