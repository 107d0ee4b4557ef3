"""Installed outside the checkout, the tool still patches and finds its profiles."""

import json
import shutil
import sys

import pytest

from patcher.lab.engine.wheels import stock_tree
from tests.launch.helpers import RECORDER, run, write_program


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(project, python):
    succeed(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", project.parent, project)
    return next(project.parent.glob("*.whl"))


def git_url(project, _python):
    settings = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        succeed("git", *settings, *step, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_patch_and_serve_work_once_installed(project, tmp_path, source):
    programs = tmp_path / "venv" / "bin"
    succeed(sys.executable, "-m", "venv", programs.parent)
    python = programs / "python"
    succeed(python, "-m", "pip", "install", source(project, python))
    shutil.rmtree(project)
    packages = json.loads(succeed(python, "-m", "pip", "list", "--format=json"))
    assert not {package["name"] for package in packages} & {"torch", "vllm"}
    tool = programs / "vllm-prefill"
    refusal = run(tool, "simulate", "mixed", cwd=tmp_path)
    assert refusal.stderr.endswith('Run: pip install "vllm-prefill[analysis]"\n')

    [site] = programs.parent.glob("lib/python*/site-packages")
    shutil.copytree(stock_tree("0.24.0"), site, dirs_exist_ok=True)
    write_program(programs / "vllm", RECORDER)
    succeed(tool, "patch", cwd=tmp_path)
    succeed(tool, "patch", "--check", cwd=tmp_path)
    started = json.loads(succeed(tool, "serve", cwd=tmp_path, PATH=programs, PROFILE="mixed"))
    assert "--max-num-partial-prefills 4" in " ".join(started["arguments"])
