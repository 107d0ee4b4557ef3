"""A process can import only one vLLM, so the tests that import it run once per release."""

import gc
from pathlib import Path

from patcher.lab.engine.activate import activate
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree

ON_VLLM = sorted(Path(__file__).parent.glob("*/on_vllm"))


def pytest_addoption(parser):
    parser.addoption("--vllm", metavar="VERSION", help="run the on_vllm folders on this release")
    parser.addoption("--vllm-tree", type=Path, help="a patched tree of it (default: a cached one)")
    parser.addoption(
        "--examples", type=int, help="random examples per property, in place of seeded"
    )


def pytest_configure(config):
    if version := config.getoption("--vllm"):
        activate(config.getoption("--vllm-tree") or patched_tree(stock_tree(version)), "INFO")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and vLLM


def pytest_ignore_collect(collection_path, config):
    return (collection_path in ON_VLLM and not config.getoption("--vllm")) or None
