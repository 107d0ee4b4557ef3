"""A vLLM that was patched without some features schedules, and refuses only their knobs."""

import json
import re
import subprocess
import sys

import pytest

from patcher.lab.engine.wheels import copy_tree, stock_tree
from patcher.rewrite.edits import ENGINE_ARGS, SCHEDULER, STAT_LOGGERS
from patcher.rewrite.rules.request_targets import STAMP
from tests.launch.helpers import RECORDER, ROOT, run_tool, write_program

from .trees import Tree

# A name in each feature's way. Changing it throughout its file changes no behaviour.
NAMES = {
    "metrics": (STAT_LOGGERS, "_histogram_cls"),
    "recorder": (ENGINE_ARGS, "get_batch_defaults"),
    "refusals": (SCHEDULER, "engine_core_outputs"),
    "request-targets": (STAMP.file, "is_pooling"),
}
REFUSED = {
    ("metrics", "recorder"): {"record_trace"},
    ("refusals", "request-targets"): {
        "shed_late",
        "min_target_itl_ms",
        "min_target_ttft_ms",
        "tenant_header",
    },
}
LEFT_OUT = [
    pytest.param(("metrics", "recorder"), marks=pytest.mark.slow),
    ("refusals", "request-targets"),
]
ADAPTIVE = {"prefill_policy": "adaptive", "target_itl_ms": 50, "target_ttft_ms": 900}

PROGRAM = """
import json, sys
from pathlib import Path
from patcher.lab.engine.activate import activate
activate(Path(sys.argv[1]))
from patcher.lab.engine.core import Engine, ModelShape, build_config

def first_step(knobs):
    try:
        config = build_config(ModelShape(), max_num_batched_tokens=4096, **knobs)
    except Exception as error:
        return str(error)
    engine = Engine(ModelShape(), config)
    engine.add("long", [1] * 9000, 1)
    engine.add("short", [2] * 30, 1)
    return engine.schedule().tokens

print(json.dumps({name: first_step(knobs) for name, knobs in json.loads(sys.argv[2]).items()}))
"""


@pytest.fixture(scope="module", params=LEFT_OUT, ids=" and ".join)
def drifted(request, tmp_path_factory):
    """A whole patched tree, and the knobs that it must refuse."""
    tree = Tree(copy_tree(stock_tree("0.36.0"), tmp_path_factory.mktemp("drifted")))
    for feature in request.param:
        file, name = NAMES[feature]
        tree.write(file, re.sub(rf"\b{name}\b", f"{name}_2", (tree.package / file).read_text()))
    assert set(tree.call_it("0.37.0").run()["left_out"]) == set(request.param)
    return tree, REFUSED[request.param]


def optional_knobs(folder):
    return {
        "record_trace": str(folder),
        "shed_late": True,
        "min_target_itl_ms": 20,
        "min_target_ttft_ms": 300,
        "tenant_header": "x-tenant",
    }


def test_the_real_scheduler(drifted, tmp_path):
    tree, refused = drifted
    knobs = optional_knobs(tmp_path)
    cases = {name: ADAPTIVE | {name: value} for name, value in knobs.items()}
    cases |= {"stock": {}, "slots": {"max_num_partial_prefills": 2}}
    command = [sys.executable, "-c", PROGRAM, tree.root, json.dumps(cases)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    steps = json.loads(done.stdout.splitlines()[-1])
    assert steps["stock"] == {"long": 4096}
    assert steps["slots"] == {"long": 4066, "short": 30}
    for name in knobs:
        if name in refused:
            assert f"--{name.replace('_', '-')}" in steps[name]
        else:
            assert steps[name]["short"] == 30


def test_serve(drifted, tmp_path):
    tree, refused = drifted
    variables = {name.upper(): value for name, value in ADAPTIVE.items()} | {
        "PATH": write_program(tmp_path / "bin" / "vllm", RECORDER).parent,
        "PYTHONPATH": tree.root,
        "SHED_LATE": 0,
    }
    for name, value in optional_knobs(tmp_path).items():
        result = run_tool("serve", "m", **variables | {name.upper(): value})
        assert result.returncode == (2 if name in refused else 0), result.stderr
        said = re.search(rf"{name.upper()}=\S+ \(environment\) needs the patch's", result.stderr)
        assert bool(said) == (name in refused)
