"""Trees that earlier versions of this tool really patched."""

import compileall
import shutil
import subprocess
import sys

import pytest

from .trees import Tree


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def sources(tree):
    return {name: entry for name, entry in tree.snapshot().items() if name.endswith(".py")}


@pytest.mark.parametrize(
    "earlier_tool", [slow("887602f"), slow("6df6148"), "7d7e368"], indirect=True
)
@pytest.mark.parametrize("version", ["0.24.0", slow("0.35.0")])
def test_it_upgrades_in_one_run_and_reverts_byte_for_byte(version, earlier_tool, tmp_path):
    tree = Tree.stock(version, tmp_path / "upgraded")
    stock = tree.snapshot()
    command = [sys.executable, "-m", "patcher", "patch", "--root", tree.root]
    subprocess.run(command, cwd=earlier_tool, check=True)
    compileall.compile_dir(tree.package / "_prefill", quiet=1)
    assert tree.run("--check")["state"] == "other-version"
    not_upgraded = Tree(shutil.copytree(tree.root, tmp_path / "not upgraded"))

    assert [tree.code(), tree.code("--check")] == [0, 0]
    assert sources(tree) == sources(Tree.patched(version, tmp_path / "fresh"))
    for patched in (tree, not_upgraded):
        assert patched.code("--revert") == 0
        assert patched.snapshot() == stock
