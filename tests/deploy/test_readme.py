"""Every command in the README is run as written, or checked as far as it can be without a GPU."""

import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

from patcher.lab.engine.wheels import copy_tree, stock_tree
from patcher.rewrite.releases import TESTED_RELEASES
from patcher.serve.launch.plan import plan_launch
from tests.deploy.test_compose import container_environ, render, services
from tests.launch.helpers import ROOT, run

# A test takes the commands that match one of these.
TREATMENTS = {
    "demo": r"make demo$",
    "test": r"make test$",
    "serve-cpu": r"make serve-cpu$",  # tests/server/test_readme.py
    "install": r"pip install |vllm-prefill patch\b",
    "serve": r"vllm serve ",
    "up": r"(\w+=\S+ )*docker compose up$",
    "run": r"docker compose run --rm ",
}
# For the tests' own environment, which make must not rebuild.
READY_MADE = f"VENV={sys.prefix} --assume-old={sys.prefix}/.ready"


def commands_in(page):
    """Each line of a code block, and inline code of several words."""
    parts = re.split(r"(?m)^ *```.*$", page)
    lines = "\n".join(parts[1::2]).replace("\\\n", "").splitlines()
    inline = [code for code in re.findall(r"`([^`]+)`", "".join(parts[::2])) if code.split()[1:]]
    return [command for line in lines + inline if (command := re.sub(r"#.*", "", line).strip())]


COMMANDS = commands_in((ROOT / "README.md").read_text())


def commands(kind):
    found = [command for command in COMMANDS if re.match(TREATMENTS[kind], command)]
    assert found, f"the README has no command for {kind!r} any more"
    return found


def untreated(found):
    return [c for c in found if not any(re.match(known, c) for known in TREATMENTS.values())]


def shell(command, folder, **variables):
    result = run("bash", "-c", command, cwd=folder, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compose_server(project, command):
    """What the container would start."""
    given = takewhile(lambda word: "=" in word, shlex.split(command))
    service = render(project, **dict(word.split("=", 1) for word in given))
    return service, plan_launch([], container_environ(service)).settings


def test_every_command_has_a_treatment():
    assert untreated(COMMANDS) == []


def test_a_new_command_is_noticed():
    page = "Try `make new` on `mixed`.\n```sh\nmake demo  # known\nmake \\\nother\n```\n"
    assert untreated(commands_in(page)) == ["make other", "make new"]


@pytest.mark.parametrize(("kind", "job"), [("demo", "benchmarks.demo"), ("test", "pytest")])
def test_the_two_commands_set_up_a_fresh_checkout(project, kind, job):
    [command] = commands(kind)
    steps = shell(f"{command} --dry-run", project)
    assert re.search(rf"(?s)-m venv .*-m pip install .* {job} ", steps)


@pytest.mark.slow
def test_the_demo_shows_adaptive_ahead_of_stock(project):
    [command] = commands("demo")
    output = shell(f"{command} {READY_MADE}", project, PYTHONPATH=project)
    stock, adaptive = re.findall(r"([\d.]+)%", re.search(r"(?m)^Requests that .*%", output)[0])
    assert float(adaptive) > float(stock)
    lines = output.strip().splitlines()
    assert len(lines) <= 23 and max(map(len, lines)) <= 100  # One screen, with the prompt.
    assert "Who pays: long prompts. " in output and "modelled" in output
    assert lines[-1].endswith(commands("up")[-1])


@pytest.mark.slow
def test_it_installs_and_patches_beside_vllm(project, tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    [site] = venv.glob("lib/python*/site-packages")
    copy_tree(stock_tree(TESTED_RELEASES[-1]), site)
    path = f"{venv}/bin{os.pathsep}{os.environ['PATH']}"
    for command in commands("install"):
        shell(command, project, PATH=path, PIP_COMPILE=0)  # Bytecode takes most of the time.
    assert (site / "vllm/_prefill").is_dir()


def test_the_gpu_server_gets_valid_flags():
    for command in commands("serve"):
        # With no variable set, the arguments would pass unread.
        launch = plan_launch(shlex.split(command)[2:], {"PORT": "8000"})
        assert launch.settings.policy == "adaptive"


def test_compose_switches_it_on_and_then_runs_a_trial(project):
    plain, trial = (compose_server(project, command)[1] for command in commands("up"))
    assert plain.policy == trial.policy == "adaptive"
    assert "trial_minutes" not in plain.values()
    assert trial.values()["trial_minutes"] > 0


def test_compose_reads_the_verdict_where_the_trial_recorded(project):
    def mounted(service, folder):
        return [v["source"] for v in service["volumes"] if Path(folder).is_relative_to(v["target"])]

    server, trial = compose_server(project, commands("up")[-1])
    recorded = trial.values()["record_trace"]
    [command] = commands("run")
    name, *arguments = shlex.split(command)[4:]
    service = services(project, "--profile", name)[name]
    assert service["entrypoint"] == ["vllm-prefill", "compare"]
    assert arguments == [recorded]
    assert mounted(service, recorded) == mounted(server, recorded) != []
