"""Modelled graph counts and padding of Gaudi decode buckets: the tables in docs/benchmarks.md.

Run from the checkout: python benchmarks/quality/gaudi_buckets.py [arguments for the trace's run]
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Microsoft's Azure LLM inference trace of 2023 (CC BY 4.0): Patel et al., Splitwise, ISCA 2024.
AZURE = ROOT.resolve().parent / "shared/data/traces/azure_llm_2023_conv.csv"
SERVER = ["--max-model-len=16384", "--max-num-seqs=128", "--kv-tokens=420000"]
EXAMPLE = ["--seq-min=512", "--seq-max=1536", "--seq-step=128", "--batch-sizes=1,8,128"]


def report(arguments: list[str]) -> int:
    print("$ vllm-prefill buckets", *arguments, flush=True)
    # The report is on standard error. No setting of this shell may reach the command.
    kept = ("HOME", "PATH", "TMPDIR", "XDG_", "PIP_", "PREFILL_CACHE_DIR")
    return subprocess.run(
        [sys.executable, "-m", "patcher", "buckets", *arguments],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if name.startswith(kept)},
        stdout=subprocess.DEVNULL,
        stderr=sys.stdout,
        check=False,
    ).returncode


if __name__ == "__main__":
    sys.exit(report([*EXAMPLE, *SERVER]) or report([str(AZURE), *SERVER, *sys.argv[1:]]))
