"""Plug-ins that vLLM loads into each process of a server under test."""

import os
from pathlib import Path


def register(folder, *functions, more=""):
    """`folder` must be on the server's PYTHONPATH."""
    metadata = folder / "under_test-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: under-test\nVersion: 1\n")
    lines = [f"{f.__name__} = tests.server.plugins:{f.__name__}" for f in functions]
    (metadata / "entry_points.txt").write_text("\n".join(["[vllm.general_plugins]", *lines, more]))


def inspect_models_in_this_process():
    """vLLM uses a child process to keep CUDA out of its own, which takes 15 s."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def break_on_demand():
    from vllm._prefill.step.step import Step

    sound = Step.admits

    def admits(*arguments):
        if Path(os.environ["BREAK_IF_THIS_EXISTS"]).exists():
            raise ZeroDivisionError
        return sound(*arguments)

    Step.admits = admits
