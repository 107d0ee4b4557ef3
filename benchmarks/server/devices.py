"""Where the servers run, and what is compared there unless the command line says otherwise."""

import os
import platform
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.server.serving import CHAT_MODEL, CPU_ENVIRONMENT, cpu_tree
from patcher.errors import UserError
from patcher.lab.engine.wheels import cached, copy_tree
from patcher.rewrite import operations
from patcher.rewrite.install import find_install
from patcher.rewrite.record import digest

SMALL_CHUNKS = "stock MAX_NUM_BATCHED_TOKENS=2048 LONG_PREFILL_TOKEN_THRESHOLD=256"


@dataclass(frozen=True)
class Device:
    describe: Callable[[], str]
    stock_tree: Callable[[], Path]
    model: str
    settings: list[str]
    traffic: str
    warm_up: str
    vllm_args: str = ""
    environment: dict[str, str] = field(default_factory=dict)


def describe_cpu() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}"


def describe_gpus() -> str:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        gpus = subprocess.check_output(query, text=True).splitlines()
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"found no NVIDIA GPU ({error}). `make bench-server` runs on the CPU."
        ) from error
    described = ["{}, {}, driver {}".format(*gpu.rsplit(", ", 2)) for gpu in gpus]
    return "; ".join([*described, describe_cpu()])


def installed_tree() -> Path:
    """A stock copy of the installed vLLM, kernels included. The install itself is only read."""
    package = find_install().package

    def build(folder: Path) -> None:
        copy_tree(package, folder / "vllm")
        operations.revert(find_install(folder))

    state = digest(repr((package, (package / "__init__.py").stat().st_mtime_ns)).encode())
    return cached(f"trees/whole-{state[:12]}", build)


DEVICES = {
    "gpu": Device(
        describe_gpus,
        installed_tree,
        model="meta-llama/Llama-3.1-8B-Instruct",
        settings=["stock", SMALL_CHUNKS, "mixed", "adaptive"],
        traffic="mixed --ttft-ms 1000 --tpot-ms 50",
        warm_up="poisson:rate=20,prompt=30-3000,output=20,requests=36",
    ),
    "cpu": Device(
        describe_cpu,
        cpu_tree,
        model=CHAT_MODEL,
        settings=[
            "stock MAX_NUM_BATCHED_TOKENS=2048",
            SMALL_CHUNKS,
            "mixed MAX_NUM_BATCHED_TOKENS=512 LONG_PREFILL_TOKEN_THRESHOLD=512",
            "adaptive MAX_NUM_BATCHED_TOKENS=2048",
            "adaptive MAX_NUM_BATCHED_TOKENS=2048 TARGET_ITL_MS=500",
        ],
        traffic="poisson:rate=0.6,prompt=30-120,output=10-20,requests=30"
        "+poisson:rate=0.08,prompt=1200-1600,output=10,requests=4"
        " --short-tokens 256 --ttft-ms 3000 --tpot-ms 600",
        warm_up="poisson:rate=2,prompt=30-400,output=6,requests=4",
        # Without AVX-512, bfloat16 is emulated and many times slower.
        vllm_args="--enforce-eager --max-model-len 8K --dtype float32",
        environment=CPU_ENVIRONMENT,
    ),
}
