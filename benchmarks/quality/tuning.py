"""How long `tune trace-round1` takes, and how near it comes to an exhaustive grid.

Run from the checkout: python -m benchmarks.quality.tuning
The grid's scores are cached by patch fingerprint, so a stopped run resumes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import as_completed
from itertools import product
from pathlib import Path

import patcher
from patcher.cli.progress import progress_bar
from patcher.lab.engine.wheels import cache_folder
from patcher.lab.report.plan_text import format_setting
from patcher.lab.results.summarise import summarise
from patcher.lab.results.targets import WORKLOAD_TARGETS
from patcher.lab.sim.cost import BUILT_IN, Machine
from patcher.lab.sim.job import job_for
from patcher.lab.sim.pool import SettingRefused
from patcher.lab.sim.simulator import Simulator
from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.workload import load_trace
from patcher.rewrite.payload import fingerprint
from patcher.rewrite.record import digest
from patcher.serve.knobs.table import (
    BUDGET,
    LONG_SLOTS,
    LONG_THRESHOLD,
    POLICY,
    SEQUENCES,
    SLOTS,
    TARGET_ITL,
)
from patcher.serve.knobs.vllm_flags import CACHE_WINDOW, FAIR_THRESHOLD

WORKLOAD = "trace-round1"
SEQUENCE_COUNTS = (3, 4, 8)
STOCK_BUDGETS = (768, 2048, 8192)
STOCK_SHAPES = ((0, ()), (512, FAIR_THRESHOLD.flags), (0, CACHE_WINDOW.flags))
SLOT_BUDGETS = (1024, 4096)
SLOT_SHAPES = ((2, 2, 0), (4, 1, 4096))
TARGETS_MS = (None, 15, 20, 30, 45)


def grid() -> Iterator[Candidate]:
    for count in SEQUENCE_COUNTS:
        for budget, (threshold, flags) in product(STOCK_BUDGETS, STOCK_SHAPES):
            knobs = {BUDGET: budget, SEQUENCES: count, LONG_THRESHOLD: threshold}
            yield Candidate.explicit(knobs, dict(flags))
        for target in TARGETS_MS:
            yield Candidate.explicit({SEQUENCES: count, POLICY: "adaptive", TARGET_ITL: target})
        for budget, shape in product(SLOT_BUDGETS, SLOT_SHAPES):
            slots = dict(zip((SLOTS, LONG_SLOTS, LONG_THRESHOLD), shape, strict=True))
            yield Candidate.explicit({BUDGET: budget, SEQUENCES: count, **slots})


def score_all(candidates: Iterable[Candidate], machine: Machine) -> list[tuple[float, Candidate]]:
    """Leaves out the settings that vLLM refuses."""
    trace, targets = load_trace(WORKLOAD), WORKLOAD_TARGETS[WORKLOAD]
    patch = fingerprint()
    with Simulator() as simulator:

        def entry(each: Candidate) -> Path:
            source = simulator.version, "" if each.policy == "stock" else patch
            key = digest(repr((source, machine, trace.requests, targets, each.key)).encode())
            return cache_folder() / "tuning-grid-1" / f"{key}.json"

        entries = {entry(each): each for each in candidates}
        pending = {
            simulator.submit(job_for(trace, machine, each.settings, **each.flags)): path
            for path, each in entries.items()
            if not path.exists()
        }
        with progress_bar(len(pending), "settings") as advance:
            for future in as_completed(pending):
                try:
                    score = summarise(future.result().results, "modelled", targets)["score"]
                except SettingRefused:
                    score = None
                draft = pending[future].with_suffix(".tmp")
                draft.parent.mkdir(parents=True, exist_ok=True)
                draft.write_text(json.dumps(score))
                draft.replace(pending[future])
                advance(1)
    scored = [(json.loads(path.read_text()), each) for path, each in entries.items()]
    return [(score, each) for score, each in scored if score is not None]


def run_tune(cost_model: str) -> Mapping:
    """The whole command, worker start-up included, in a folder that has no .env."""
    start = "import sys; sys.path.insert(0, sys.argv.pop(1)); import patcher.__main__"
    command = [sys.executable, "-c", start, str(Path(patcher.__file__).parents[1])]
    command += ["tune", WORKLOAD, "--json", "--cost-model", cost_model]
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    wall_s = time.perf_counter() - started
    report = json.loads(done.stdout)
    print(f"tune: {report['simulations']} runs in {wall_s:.0f} s")
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost-model", choices=BUILT_IN, default="reference")
    parser.add_argument("--no-grid", action="store_true", help="only time tune")
    args = parser.parse_args()
    winner, *others = run_tune(args.cost_model)["runs"]
    for run in (winner, *others):
        setting = format_setting(run["knobs"], run["vllm_flags"])
        print(f"{run['name']}, modelled score {run['score']:.4f}  {setting}")
    if args.no_grid:
        return 0
    scored = score_all(grid(), BUILT_IN[args.cost_model])
    for policy, count in Counter(each.policy for _, each in scored).items():
        score, best = max((s for s in scored if s[1].policy == policy), key=lambda s: s[0])
        print(f"best of {count} {policy}: {score:.4f}  {format_setting(best.knobs, best.flags)}")
    ratio = winner["score"] / max(score for score, _ in scored)
    print(f"tune reaches {ratio:.1%} of the best of {len(scored)} valid settings")
    return 0 if ratio >= 0.98 else 1


if __name__ == "__main__":
    sys.exit(main())
