"""`vllm-prefill health`: the image's healthcheck."""

import argparse

from patcher.serve.launch.probe import Unhealthy, probe
from patcher.serve.launch.process import find_server

# Below the Dockerfile's HEALTHCHECK timeout, so that the reason reaches `docker inspect`.
TIMEOUT_SECONDS = 8


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-prefill health",
        description="Ask the running `vllm serve` for /health. Exits 0 if it is healthy, else 1.",
    )
    parser.add_argument("--pid", type=int, help="the server's process (default: the first found)")
    pid = parser.parse_args(argv).pid
    server = find_server(pid)
    if server is None:
        raise Unhealthy("no `vllm serve` is running" + ("" if pid is None else f" as {pid}"))
    print(f"healthy: {probe(server, TIMEOUT_SECONDS)}")
    return 0
