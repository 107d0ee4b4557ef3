"""Time and peak memory of `vllm-prefill trace` as a file grows, for each length-only format.

Run from the checkout: python benchmarks/speed/trace_reading.py
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path


def azure(rows: int, rng: random.Random) -> Iterator[str]:
    yield "TIMESTAMP,ContextTokens,GeneratedTokens"
    moment = datetime(2024, 1, 1)
    for _ in range(rows):
        moment += timedelta(seconds=rng.expovariate(5))
        yield f"{moment},{rng.randint(100, 8000)},{rng.randint(1, 1000)}"


def mooncake_lengths(rows: int, rng: random.Random) -> Iterator[str]:
    for row in range(rows):
        lengths = {"input_length": rng.randint(100, 8000), "output_length": rng.randint(1, 1000)}
        yield json.dumps({"timestamp": 200 * row, **lengths})


def mooncake_ids(rows: int, rng: random.Random) -> Iterator[str]:
    """About 23 ids a row, as in the public trace; a third of the rows continue a recent one."""
    recent: deque[list[int]] = deque([[0, 1]], maxlen=1000)
    next_id = 2
    for row in range(rows):
        prefix = rng.choice(recent)[:-1] if rng.random() < 1 / 3 else [0]
        added = rng.randint(1, 29)
        ids = [*prefix, *range(next_id, next_id + added)]
        next_id += added
        recent.append(ids)
        length = 512 * len(ids) - rng.randrange(512)
        lengths = {"input_length": length, "output_length": rng.randint(1, 1000)}
        yield json.dumps({"timestamp": 200 * row, **lengths, "hash_ids": ids})


def measure(path: Path, rows: int) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak resident megabytes of the whole command."""
    command = [sys.executable, "-m", "patcher", "trace", str(path), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    wall_s = time.perf_counter() - start
    if status or json.loads(output)["requests"] != rows:
        sys.exit(f"{path} was not read in full")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return wall_s, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    sizes = parser.parse_args().rows
    print(f"{'format':<18}{'rows':>10}{'wall s':>8}{'CPU s':>8}{'CPU us/row':>12}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace")
        for generate in (azure, mooncake_lengths, mooncake_ids):
            for rows in sizes:
                with path.open("w") as file:
                    file.writelines(f"{line}\n" for line in generate(rows, random.Random(0)))
                wall_s, cpu_s, megabytes = measure(path, rows)
                print(
                    f"{generate.__name__:<18}{rows:>10,}{wall_s:>8.1f}{cpu_s:>8.1f}"
                    f"{cpu_s / rows * 1e6:>12.1f}{megabytes:>9.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
