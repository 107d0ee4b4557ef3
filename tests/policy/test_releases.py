"""Runs the tests in the on_vllm folders on the three source shapes, a process for each."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from patcher import errors, extras
from patcher.lab import engine
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from tests.conftest import ON_VLLM
from tests.launch.helpers import ROOT
from tests.rewrite.trees import RELEASES

SELF_CONTAINED = """
import sys
from pathlib import Path
sys.modules["patcher"] = None
from stand_in.engine.activate import activate
activate(Path(sys.argv[1]))
from stand_in.engine.core import Engine, ModelShape, build_config
knobs = dict(max_num_batched_tokens=4096, max_num_partial_prefills=2, max_long_partial_prefills=2)
engine = Engine(ModelShape(), build_config(ModelShape(), **knobs))
engine.add("a", [1] * 9000, 1)
engine.add("b", [2] * 9000, 1)
print(engine.schedule().tokens)
"""


# What differs most on an old release. A run without the slow tests has only these there.
QUICK = [ROOT / "tests/policy/on_vllm" / name for name in ("api", "backports", "engine", "steps")]


@pytest.mark.parametrize(
    ("version", "folders"),
    [
        pytest.param(RELEASES[0], QUICK, id="oldest, in part"),
        pytest.param(RELEASES[0], ON_VLLM, id="oldest", marks=pytest.mark.slow),
        pytest.param(RELEASES[1], ON_VLLM, id="middle", marks=pytest.mark.slow),
        pytest.param(RELEASES[2], ON_VLLM, id="newest"),
    ],
)
def test_the_policy_on_the_real_scheduler(version, folders, pytestconfig):
    command = [sys.executable, "-m", "pytest", *folders, "--vllm", version, "-q"]
    command += ["--show-capture=no", "-m", pytestconfig.getoption("markexpr")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout.splitlines()[-1]


def test_a_patched_tree_runs_where_this_project_cannot_be_imported(tmp_path):
    """The no-GPU engine is copied under another name, without the patcher or the policy."""
    stand_in = shutil.copytree(Path(engine.__file__).parent, tmp_path / "stand_in/engine").parent
    for module in (errors, extras):
        shutil.copy(module.__file__, stand_in)
    for path in stand_in.rglob("*.py"):
        path.write_text(re.sub(r"from patcher\.(lab\.)?", "from stand_in.", path.read_text()))
    command = [sys.executable, "-c", SELF_CONTAINED, patched_tree(stock_tree("0.36.0"))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.endswith("{'a': 2048, 'b': 2048}\n"), done.stderr
