"""An existing deployment's arguments and user, moved onto our entrypoint."""

import getpass
import os
import pwd
from pathlib import Path

import pytest

from patcher.errors import UserError
from patcher.serve.launch.user import fit_to_user
from tests.launch.helpers import plan, planned, run_tool


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve",
        "/opt/venv/bin/vllm serve",
        "serve",
        "vllm-prefill serve",
        "python3 -u -m vllm.entrypoints.openai.api_server",
        "/usr/bin/python3.12 -m vllm.entrypoints.cli.main serve",
        "-m vllm.entrypoints.openai.api_server",
    ],
)
def test_a_repeated_command_is_dropped_with_a_note(command):
    for launch in (
        plan(f"{command} m --seed 1"),
        plan(f"{command} m --seed 1", MODEL="other"),
        plan(EXTRA_ARGS=f"{command} m --seed 1"),
    ):
        assert launch.command == ["vllm", "serve", "m", "--seed", "1"]
        assert launch.notes == [f"`{command}` is left out: the entrypoint already runs it"]


@pytest.mark.parametrize("model", ["org/vllm", "org/python-7b", "/models/bash", "org/serve"])
def test_a_model_is_not_taken_for_a_command(model):
    assert planned(f"{model} --served-model-name serve") == f"{model} --served-model-name serve"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'vllm serve m --api-key s3cret'", "shell command"),
        ("/bin/bash -ec 'vllm serve m'", "shell command"),
        ("-c 'vllm serve m'", "shell command"),
        ("vllm bench serve", "only serves"),
    ],
)
def test_other_commands_are_refused(arguments, message):
    with pytest.raises(UserError, match=message) as refusal:
        plan(arguments)
    assert "s3cret" not in str(refusal.value)


def test_a_threshold_that_stops_capping_is_warned_of():
    capped = "m --long-prefill-token-threshold 512"
    shown = run_tool("serve", "--print", *f"vllm serve {capped}".split(), PROFILE="trace-round1")
    assert "note: `vllm serve` is left out" in shown.stdout
    assert "WARNING: LONG_PREFILL_TOKEN_THRESHOLD=512 (command line) does not cap" in shown.stdout
    for fix in ({"PROFILE": "stock", "PORT": "1"}, {"MAX_NUM_PARTIAL_PREFILLS": "2"}):
        assert plan(capped, **{"PROFILE": "trace-round1"} | fix).settings.warnings == []


def test_a_user_without_an_account_gets_a_name_and_a_home(monkeypatch, tmp_path):
    stranger = max(entry.pw_uid for entry in pwd.getpwall()) + 1
    monkeypatch.setattr(os, "getuid", lambda: stranger)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "missing")})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises((KeyError, OSError)):
        getpass.getuser()
    [note] = fit_to_user(os.environ)
    assert getpass.getuser() == "vllm"
    assert Path(os.environ["HOME"]).is_dir()
    assert os.environ["HOME"] in note
    assert fit_to_user(os.environ) == []
