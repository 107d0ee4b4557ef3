"""Stock beside both policies on a real clock: the CPU server, real weights, one run."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from patcher.engine.trees import patched_tree
from patcher.report.comparison import format_comparison
from patcher.results import Summary
from tests.server.running import CHAT_MODEL, CPU_ENVIRONMENT, REPOSITORY, SERVE, cpu_tree, serving

TRACE = REPOSITORY / "examples/small-synthetic.jsonl"
TARGETS = ["--ttft-ms", "1500", "--tpot-ms", "250"]
COMMON = {"MODEL": CHAT_MODEL, "MAX_MODEL_LEN": "8K", "EXTRA_ARGS": "--enforce-eager"}
STOCK = {"PROFILE": "stock", "MAX_NUM_BATCHED_TOKENS": "2048"}
SETTINGS = {
    "stock": STOCK,
    "stock T=256": STOCK | {"LONG_PREFILL_TOKEN_THRESHOLD": "256"},
    "slots": {
        "PROFILE": "mixed",
        "MAX_NUM_BATCHED_TOKENS": "512",
        "LONG_PREFILL_TOKEN_THRESHOLD": "512",
    },
    "adaptive": {"PROFILE": "adaptive", "MAX_NUM_BATCHED_TOKENS": "2048", "TARGET_ITL_MS": "200"},
}


def replay(url: str, *options: str) -> Summary:
    command = [sys.executable, "-m", "patcher", "replay", str(TRACE), "--url", url, "--json"]
    return json.loads(subprocess.check_output([*command, *TARGETS, *options]))


def measure(variables: dict[str, str]) -> Summary:
    tree = cpu_tree() if variables["PROFILE"] == "stock" else patched_tree(cpu_tree())
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(tree, SERVE, Path(folder), **CPU_ENVIRONMENT, **COMMON, **variables) as server,
    ):
        replay(server.url, "--limit", "4")  # warms the kernels
        summary = replay(server.url)
        if actual := server.metric("vllm:prefill_policy_actual_step_seconds_total"):
            error = server.metric("vllm:prefill_policy_step_error_seconds_total")
            print(f"adaptive's step-time predictions were off by {error / actual:.0%}")
    return summary


if __name__ == "__main__":
    print(format_comparison({name: measure(each) for name, each in SETTINGS.items()}))
