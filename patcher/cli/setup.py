"""Install vLLM's dependencies, and fetch its source, into the cache. No GPU is needed."""

import argparse

from patcher.lab.engine.interpreter import set_up_interpreter
from patcher.lab.sim.simulator import choose_stock_tree


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="vllm-prefill setup", description=__doc__)
    parser.add_argument("--vllm", metavar="VERSION", help="the release to fetch")
    args = parser.parse_args(argv)
    python = set_up_interpreter()
    version, tree = choose_stock_tree(args.vllm)
    print(f"Ready: vLLM {version} in {tree}, run by {python}")
    return 0
