"""Wall time of `patch` and `patch --check`, beside an interpreter that does nothing."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from patcher.lab.engine.wheels import copy_tree, stock_tree
from patcher.lab.report.text import format_table

ROUNDS = 5


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def row(version: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        patch = ("-m", "patcher", "patch", "--root", copy_tree(stock_tree(version), Path(folder)))
        commands = (patch, (*patch, "--check"), (*patch, "--revert"), ("-c", "pass"))
        rounds = [[seconds(*command) for command in commands] for _ in range(ROUNDS)]
    return [version, *(f"{statistics.median(times):.2f}" for times in zip(*rounds, strict=True))]


if __name__ == "__main__":
    header = ["vLLM", "patch, s", "--check, s", "--revert, s", "bare Python, s"]
    print(format_table(header, [row(version) for version in ("0.24.0", "0.32.0", "0.35.0")]))
