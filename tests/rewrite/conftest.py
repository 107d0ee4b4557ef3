import functools
import subprocess
from pathlib import Path

import pytest

from patcher.rewrite import source

from .trees import Tree

remembered = functools.cache(source.rewrite_source)


@pytest.fixture(autouse=True)
def rewrite_each_source_once(monkeypatch):
    monkeypatch.setattr(
        source, "rewrite_source", lambda text, rules: remembered(text, tuple(rules))
    )


@pytest.fixture
def tree(tmp_path):
    return Tree.stock("0.24.0", tmp_path)


@pytest.fixture
def patched(tmp_path):
    return Tree.patched("0.24.0", tmp_path)


@pytest.fixture(scope="session")
def earlier_tool(request, tmp_path_factory):
    """A folder with the `patcher` package of the commit that is the parameter."""
    folder = tmp_path_factory.mktemp(request.param)
    command = ["git", "archive", request.param, "patcher"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history holds {request.param}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
