"""Run the real command against a `vllm` that only reports how it was started."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from patcher.serve.gaudi import variables as gaudi
from patcher.serve.launch.options import EXTRA_ARGS
from patcher.serve.launch.plan import SETTABLE, plan_launch
from patcher.serve.launch.secrets import SECRETS

ROOT = Path(__file__).parents[2]
VARIABLES = {"PROFILE", EXTRA_ARGS, *SECRETS.values(), *(knob.variable for knob in SETTABLE)}
GAUDI_VARIABLES = {*gaudi.MEANINGS, gaudi.BUCKET_FILE, gaudi.CONTIGUOUS_PA}
RECORDER = """\
import json, os, sys
print(json.dumps({"arguments": sys.argv[1:], "environ": dict(os.environ), "pid": os.getpid()}))
"""


def plan(arguments="", **environ):
    return plan_launch(shlex.split(arguments), environ)


def planned(arguments="", **environ):
    """The arguments that vLLM would get, as one string."""
    return shlex.join(plan(arguments, **environ).command[2:])


def clean_environ(**variables):
    ours = {*VARIABLES, *GAUDI_VARIABLES, "PYTHONPATH"}
    inherited = {k: v for k, v in os.environ.items() if k not in ours}
    return inherited | {name: str(value) for name, value in variables.items()}


def write_program(path, source, python=sys.executable):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{python}\n{source}")
    path.chmod(0o755)
    return path


def run(*command, cwd=ROOT, **variables):
    return subprocess.run(
        command,
        cwd=cwd,
        env=clean_environ(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def run_tool(*arguments, **variables):
    return run(sys.executable, "-m", "patcher", *arguments, **variables)
