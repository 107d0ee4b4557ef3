import functools
import os
import subprocess
from pathlib import Path

import pytest

from patcher.rewrite import source, status
from patcher.rewrite.evidence import rules_without_evidence

from .trees import Tree

rewritten = functools.cache(source.rewrite_source)
examined = functools.cache(
    lambda text, rules, made: rules_without_evidence(text, rules, dict(made))
)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """Each source is rewritten and examined once, and no test in this process cuts the power."""

    def evidence(text, rules, made):
        return examined(
            text, tuple(rules), tuple((r.name, (*made.get(r.name, ()),)) for r in rules)
        )

    monkeypatch.setattr(source, "rewrite_source", lambda text, rules: rewritten(text, tuple(rules)))
    monkeypatch.setattr(status, "rules_without_evidence", evidence)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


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
