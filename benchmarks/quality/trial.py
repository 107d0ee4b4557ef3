"""Whether a trial tells the truth, in the simulator, where whole runs of each arm can be had.

The server's own trial and recorder run on vLLM's scheduler, and `compare` reads their files.
Times are modelled. A verdict or a miss counts if any look would have shown it.
"""

import argparse
import math
import os
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

from benchmarks.data import MOONCAKE, TRACES
from patcher.lab.engine.activate import activate
from patcher.lab.engine.shape import ModelShape
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.lab.results import RequestResult, Targets
from patcher.lab.results.summarise import summarise
from patcher.lab.results.summary import DEFAULT_SHORT_TOKENS
from patcher.lab.results.trial import Conclusion, conclude
from patcher.lab.results.trial_evidence import Evidence, Figure, gather
from patcher.lab.sim.cost import SMOOTH, Machine
from patcher.lab.sim.job import Job
from patcher.lab.workload import Request, Trace, load_trace
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.recording_files import load_recording
from patcher.rewrite.releases import TESTED_RELEASES

# Slow, so that its traffic takes few steps.
SLOW = Machine("slow", SMOOTH.cost.scaled(20), ModelShape(8192, 100_000, 128), 2048, 64)
SLOW_TARGETS = Targets(ttft_ms=2000)
ADAPTIVE = {"prefill_policy": "adaptive"}
MEAN_TTFT = Figure("all", "ttft_ms")
DECIDED = ("better", "worse", "mixed")


def bursts_and_drift(seed: int, minutes: int = 20) -> Trace:
    """The rate swings by half over a day shortened to an hour. Bursts come every two minutes."""
    rng, tree, arrivals_s = random.Random(seed), PrefixTree(), []
    phase, now = rng.uniform(0, math.tau), 0.0
    while (now := now + rng.expovariate(0.9)) < 60 * minutes:
        if 1.5 * rng.random() < 1 + 0.5 * math.sin(phase + math.tau * now / 3600):
            size = rng.randint(4, 16) if rng.random() < 1 / 72 else 1
            arrivals_s += [now + rng.uniform(0, 3) for _ in range(size)]
    requests = []
    for at, arrival_s in enumerate(sorted(arrivals_s)):
        prompt = rng.randint(2500, 6000) if rng.random() < 0.15 else rng.randint(100, 800)
        node = tree.extend(ROOT, prompt)
        requests.append(Request(str(at), arrival_s, prompt, rng.randint(2, 4), 0, node))
    return Trace("bursts and drift", "generated", requests, tree).select()


def simulated(trace: Trace, machine: Machine, **knobs: object) -> Any:
    from patcher.lab.sim.run import Simulation

    return Simulation(Job(trace, machine, {"async_scheduling": True} | knobs, patched=True))


def skipping_repeats(simulation: Any) -> AbstractContextManager:
    """As the tuner's rough runs do. The recorder misses those steps, so its ITL means nothing."""
    from patcher.lab.engine import shortcuts

    def coast(engine: Any, *details: Any, real: Any = shortcuts.coast) -> None:
        real(engine, *details)
        engine.guard.timer.in_flight.clear()  # or one would be timed as all of them

    simulation._servers[0]._may_coast = True
    return mock.patch.object(shortcuts, "coast", coast)


def run_trial(
    trace: Trace,
    machine: Machine,
    targets: Targets,
    seed: int,
    rough: bool = False,
    **knobs: object,
) -> Evidence:
    """The seed is when it starts, which draws the order of the blocks."""
    start_s = random.Random(seed).uniform(0, 1e6)
    shifted = [r._replace(arrival_s=r.arrival_s + start_s) for r in trace.requests]
    with tempfile.TemporaryDirectory() as folder:
        minutes = trace.requests[-1].arrival_s / 60
        knobs |= {"prefill_trial_minutes": minutes, "record_trace": folder}
        simulation = simulated(replace(trace, requests=shifted), machine, **knobs)
        [engine] = simulation.engines
        with skipping_repeats(simulation) if rough else nullcontext():
            simulation.run()
        engine.scheduler.shutdown()
        assert not engine.guard.recorder.writer.lost
        recording = load_recording(Path(folder))
    return gather(recording, targets, DEFAULT_SHORT_TOKENS)


def looks(evidence: Evidence) -> list[Conclusion]:
    """After each pair of blocks."""
    pairs = len(evidence.cells[MEAN_TTFT])
    return [conclude({f: c[:n] for f, c in evidence.cells.items()}) for n in range(1, pairs + 1)]


def true_values(results: list[RequestResult], targets: Targets) -> dict[Figure, float]:
    """By the simulator's own summary, which shares no code with a trial's."""
    summary = summarise(results, "modelled", targets)
    values = {
        Figure(group, metric, statistic): summary[group][metric][statistic]
        for group in ("all", "short", "long")
        for metric in ("ttft_ms", "tpot_ms", "itl_ms")
        for statistic in ("mean", "p99")
    }
    return values | {
        Figure("all", "request_ms"): 1000 * fmean(r.finish_s - r.arrival_s for r in results),
        Figure("all", "requests_per_s"): summary["all"]["requests_per_s"],
        Figure("all", "inside_targets"): summary["inside_targets"],
    }


def coverage(
    conclusion: Conclusion, arms: list[list[RequestResult]], targets: Targets
) -> Iterator[str]:
    stock, policy = (true_values(results, targets) for results in arms)
    last = conclusion.estimates
    missed = [
        each.figure
        for each in last
        if each.interval
        and not each.interval[0] <= policy[each.figure] / stock[each.figure] <= each.interval[1]
    ]
    yield from (f"the interval missed: {' '.join(figure)}" for figure in missed)
    yield from (f"no interval: {' '.join(each.figure)}" for each in last if not each.interval)
    yield "some interval missed" if missed else "every interval covered the true ratio"
    print(f"  mean TTFT is truly {policy[MEAN_TTFT] / stock[MEAN_TTFT]:.2f} x stock's")


def report(seed: int, evidence: Evidence, last: Conclusion) -> str:
    [ttft] = [each for each in last.estimates if each.figure == MEAN_TTFT]
    interval = " to ".join(f"{end:.2f}" for end in ttft.interval or ())
    lengths = sorted({block.seconds for block in evidence.blocks})
    print(
        f"{seed}: {last.verdict}; {last.pairs} pairs of {lengths} s;",
        f"mean TTFT {ttft.ratio:.2f} ({interval or 'no interval'})",
        *(f"{check.metric} {value:.2f}" for check, value in last.contamination.items()),
        flush=True,
    )
    return f"at the end: {last.verdict}"


def stock_against_stock(seed: int) -> Iterator[str]:
    # With a live profile, a server may run a trial although no policy is set.
    trace = bursts_and_drift(seed)
    evidence = run_trial(trace, SLOW, SLOW_TARGETS, seed, prefill_live_profile=os.devnull)
    seen = looks(evidence)
    yield report(seed, evidence, seen[-1])
    if any(each.verdict in DECIDED for each in seen):
        yield "a false verdict at some look"
    intervals = [e.interval for each in seen for e in each.estimates if e.interval]
    if not all(low <= 1 <= high for low, high in intervals):
        yield "some interval missed 1 at some look"


def covers(seed: int) -> Iterator[str]:
    trace = bursts_and_drift(seed)
    evidence = run_trial(trace, SLOW, SLOW_TARGETS, seed, **ADAPTIVE)
    yield report(seed, evidence, last := conclude(evidence.cells))
    arms = [simulated(trace, SLOW, **knobs).run().results for knobs in ({}, ADAPTIVE)]
    yield from coverage(last, arms, SLOW_TARGETS)


def made_worse(seed: int) -> Iterator[str]:
    """The most work goes first, and steps are as long as stock's."""
    from vllm._prefill.adaptive import order, planner

    with (
        mock.patch.object(order, "due", lambda wait, work_s: wait.since - 10 * work_s),
        mock.patch.object(planner.Adaptive, "limit", lambda *_: planner.Limit(math.inf)),
    ):
        evidence = run_trial(bursts_and_drift(seed, 120), SLOW, SLOW_TARGETS, seed, **ADAPTIVE)
    yield report(seed, evidence, conclude(evidence.cells))


def mooncake(seed: int, traces: Path) -> Iterator[str]:
    """Two hours at the headline's rate, from a place in the trace that the seed draws."""
    whole = load_trace(str(traces / MOONCAKE)).scale_time(3.2)
    first_s = random.Random(-seed).uniform(0, whole.requests[-1].arrival_s - 7200)
    kept = [r for r in whole.requests if first_s <= r.arrival_s < first_s + 7200]
    trace = replace(whole, requests=kept).select()
    evidence = run_trial(
        trace, SMOOTH, Targets(ttft_ms=2000, tpot_ms=50), seed, rough=True, **ADAPTIVE
    )
    yield report(seed, evidence, last := conclude(evidence.cells))
    gains = [each.figure for each in last.estimates if each.verdict == "better"]
    if MEAN_TTFT in gains and last.verdict in DECIDED:
        yield "found the gain in mean TTFT"


def contaminated(seed: int) -> Iterator[str]:
    """A backlog that never clears, and more agents than the cache can hold."""
    overload = bursts_and_drift(seed, 40).scale_time(0.35)
    evidence = run_trial(overload, SLOW, SLOW_TARGETS, seed, **ADAPTIVE)
    yield f"overload, {report(seed, evidence, conclude(evidence.cells))}"
    agents = load_trace("agents", seed=seed).paced(32, None, 900)
    knobs = ADAPTIVE | {"max_cold_wait_s": 360}
    evidence = run_trial(agents, SMOOTH, SLOW_TARGETS, seed, rough=True, **knobs)
    yield f"agents, {report(seed, evidence, conclude(evidence.cells))}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.trial", description=__doc__)
    parser.add_argument(
        "--only", choices=["stock", "coverage", "worse", "contaminated", "mooncake"]
    )
    parser.add_argument(
        "--seeds", type=int, nargs=2, metavar=("FIRST", "END"), help="develop below 1000"
    )
    parser.add_argument("--vllm", default=TESTED_RELEASES[-1])
    parser.add_argument("--traces", type=Path, default=TRACES, help=f"the folder with {MOONCAKE}")
    args = parser.parse_args()
    activate(patched_tree(stock_tree(args.vllm)))
    checks = {
        "stock": (stock_against_stock, 200),
        "coverage": (covers, 40),
        "worse": (made_worse, 10),
        "contaminated": (contaminated, 2),
        "mooncake": (partial(mooncake, traces=args.traces), 6),
    }
    for name, (check, count) in checks.items():
        if args.only in (None, name):
            seeds = range(*(args.seeds or (1000, 1000 + count)))
            found = Counter(each for seed in seeds for each in check(seed))
            lines = (f"  {times:>4}  {what}" for what, times in sorted(found.items()))
            print(f"{name}, of {len(seeds)} trials:", *lines, sep="\n")


if __name__ == "__main__":
    main()
