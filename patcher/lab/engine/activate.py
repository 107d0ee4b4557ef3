"""Makes this process import vLLM from a given tree. A process can hold only one."""

import os
import sys
from pathlib import Path

from patcher.lab.engine.shape import engine_environment


def activate(tree: Path, log_level: str = "ERROR") -> None:
    os.environ.update(engine_environment(), VLLM_LOGGING_LEVEL=log_level, VLLM_PLUGINS="")
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
    sys.dont_write_bytecode = False  # importing vLLM takes three times as long without
    sys.path.insert(0, str(tree))

    from patcher.lab.engine import platform

    platform.install()
