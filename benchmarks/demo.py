"""`make demo`: patches a copy of vLLM, and shows on one screen what `adaptive` changes."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from patcher.errors import UserError
from patcher.lab.engine.wheels import copy_tree, stock_tree
from patcher.lab.report.text import format_number, format_share, format_table

TREE = Path("build/demo")
TTFT_MS, ALONE_MULTIPLE, TPOT_MS = 1000, 3, 50
Run = dict[str, Any]  # One of `runs` in `simulate --json`.


def _long_wait_s(run: Run) -> float:
    return run["long"]["ttft_ms"]["mean"] / 1000


def _request_s(run: Run) -> float:
    times = run["per_request"]
    return fmean(times["finish_s"]) - fmean(times["arrival_s"])


TIMES: dict[str, Callable[[Run], float]] = {
    "Mean time to the end of the answer, s": _request_s,
    "Short prompts' p99 wait for a first token, s": lambda r: r["short"]["ttft_ms"]["p99"] / 1000,
    "Long prompts' mean wait for a first token, s": _long_wait_s,
    "p99 pause between tokens, ms": lambda run: run["all"]["itl_ms"]["p99"],
    "Time to serve all requests, s": lambda run: run["total_time_s"],
}


def _tool(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "patcher", *map(str, arguments), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise UserError(f"`vllm-prefill {arguments[0]}` failed with exit code {done.returncode}")
    return json.loads(done.stdout)


def _who_pays(stock: Run, adaptive: Run) -> str:
    before, after = _long_wait_s(stock), _long_wait_s(adaptive)
    if after <= before:
        return "Who pays: long prompts usually do, but here their mean wait did not grow."
    return (
        "Who pays: long prompts. Short ones pass them, "
        f"so they wait {after / before - 1:.0%} longer for a first token."
    )


def conclusion(patch: dict[str, Any], stock: Run, adaptive: Run) -> str:
    runs = (stock, adaptive)
    rows = [["Requests that were fast enough", *(format_share(r["inside_targets"]) for r in runs)]]
    rows += [[name, *(format_number(read(run)) for run in runs)] for name, read in TIMES.items()]
    return f"""
Patched a copy of vLLM {patch["vllm_version"]} in {TREE}. `patch --check` passes.

The same {stock["requests"]} requests then ran on vLLM's scheduler, as it is (stock) and with our
adaptive policy. Of those, {stock["long"]["requests"]} have long prompts. The rest are short.

{format_table(["", "stock", "adaptive"], rows)}

Fast enough means a first token within {TTFT_MS / 1000:g} s plus {ALONE_MULTIPLE} times its wait \
on an idle
server, and then {TPOT_MS} ms or less for each token, on average.

{_who_pays(stock, adaptive)}

These times are modelled, for an 8B model on an H100. No GPU ran.
Next, measure it on your own traffic:  TRIAL_MINUTES=120 docker compose up"""


def main(release: str) -> None:
    shutil.rmtree(TREE, ignore_errors=True)
    copy_tree(stock_tree(release), TREE)
    print(f"Patching a copy of vLLM {release} ...", file=sys.stderr)
    _tool("patch", "--root", TREE)
    patch = _tool("patch", "--root", TREE, "--check")
    print("Simulating stock and adaptive ...", file=sys.stderr)
    targets = ["--ttft-ms", TTFT_MS, "--ttft-alone-multiple", ALONE_MULTIPLE, "--tpot-ms", TPOT_MS]
    runs = _tool("simulate", "mixed", "--vllm", release, "--compare", "adaptive", *targets)["runs"]
    # Knobs in the shell add columns between these two.
    print(conclusion(patch, runs[0], runs[-1]))


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except UserError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
