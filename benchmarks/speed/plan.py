"""Time and memory of one `plan`: three GPU types on 2,000 Mooncake requests, or 40 agents."""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

TARGETS = "--ttft-ms 2000 --tpot-ms 50"
QUESTIONS = {
    "mooncake": "traces/mooncake_conversation_trace.jsonl --limit 2000 "
    "--model-config models/Meta-Llama-3.1-8B --gpu h100,h200,l40s --vllm 0.35.0",
    "agents": "agents --concurrency 40 --time-limit-s 180 "
    "--model-config models/Qwen3-32B --gpu h100 --max-model-len 131072 --vllm 0.36.0",
}


def resident_bytes(parent: psutil.Process) -> int:
    """Pages that the workers share count once."""
    with suppress(psutil.NoSuchProcess):
        everyone = (parent, *parent.children(recursive=True))
        return sum(each.memory_full_info().pss for each in everyone)
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--question", choices=QUESTIONS, default="mooncake")
    args = parser.parse_args()
    words = f"{QUESTIONS[args.question]} {TARGETS}".split()
    question = [args.data / word if "/" in word else word for word in words]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "patcher", "plan", *question]) as plan:
        parent = psutil.Process(plan.pid)
        while plan.returncode is None:
            peak = max(peak, resident_bytes(parent))
            with suppress(subprocess.TimeoutExpired):
                plan.wait(timeout=5)
    print(f"\n{time.perf_counter() - start:.0f} s, and at most {peak / 1e9:.2f} GB")
    sys.exit(plan.returncode)


if __name__ == "__main__":
    main()
