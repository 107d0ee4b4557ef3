import json
import re
import shutil
import subprocess
import sys

import pytest

from patcher.lab.engine.wheels import stock_tree
from patcher.serve.launch.flags import KNOWN_FLAGS, full_name
from tests.launch.helpers import RECORDER, ROOT, clean_environ, run, run_tool, write_program


@pytest.fixture
def path(tmp_path):
    return write_program(tmp_path / "bin" / "vllm", RECORDER).parent


def test_serve_becomes_vllm(path):
    with subprocess.Popen(
        [sys.executable, "-m", "patcher", "serve", "m", "--api-key", "s3cret"],
        cwd=ROOT,
        env=clean_environ(PATH=path, MAX_NUM_SEQS="8"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        output, log = process.communicate()
    started = json.loads(output)
    assert started["pid"] == process.pid
    assert started["arguments"] == ["serve", "m", "--max-num-seqs", "8"]
    assert started["environ"]["VLLM_API_KEY"] == "s3cret"
    assert log == "vllm-prefill serve: vllm serve m --max-num-seqs 8\n"


def test_print_shows_each_source_and_starts_nothing(path):
    result = run_tool("serve", "--print", "-tp", "2", PATH=path, PROFILE="mixed", PORT="9000")
    assert result.stdout.startswith("vllm serve --max-num-batched-tokens 4096 ")
    rows = [re.split(r"  +", line) for line in result.stdout.splitlines()]
    assert ["TENSOR_PARALLEL_SIZE", "2", "command line"] in rows
    assert ["PORT", "9000", "environment"] in rows
    assert ["MAX_NUM_PARTIAL_PREFILLS", "4", "profile mixed"] in rows
    assert ["MAX_MODEL_LEN", "-", "default"] in rows
    assert '"pid"' not in result.stdout


def test_help_lists_the_variables_and_then_vllms_flags(path):
    *ours, theirs = run_tool("serve", "--help", PATH=path).stdout.splitlines()
    assert any(line.startswith("MAX_NUM_SEQS") for line in ours)
    assert json.loads(theirs)["arguments"] == ["serve", "--help"]


def test_a_bad_value_stops_before_any_slow_import(path):
    command = sys.executable, "-X", "importtime", "-m", "patcher", "serve"
    result = run(*command, PATH=path, PROFILE="mixed", MAX_NUM_SEQS="two")
    *imports, message = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert message.startswith("vllm-prefill serve: MAX_NUM_SEQS is 'two'; set it to")
    packages = {line.split()[-1].partition(".")[0] for line in imports}
    assert "patcher" in packages
    assert not packages & {"libcst", "torch", "vllm"}


def test_no_vllm_on_the_path(tmp_path):
    result = run_tool("serve", PATH=tmp_path)
    assert result.returncode == 2
    assert "cannot run `vllm` from PATH" in result.stderr


def test_a_policy_needs_the_patch(path, tmp_path):
    tree = shutil.copytree(stock_tree("0.24.0"), tmp_path / "site")
    variables = {"PATH": path, "PYTHONPATH": tree, "PROFILE": "trace-round1"}
    refused = run_tool("serve", MAX_NUM_PARTIAL_PREFILLS=2, **variables)
    assert refused.returncode == 2
    assert "not patched" in refused.stderr
    assert "run `vllm-prefill patch`" in refused.stderr

    assert run_tool("patch", "--root", tree).returncode == 0
    assert (
        "--prefill-profile-knobs" in json.loads(run_tool("serve", **variables).stdout)["arguments"]
    )


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        ({"PREFILL_DEFAULT_PROFILE": "adaptive"}, "serve"),
        ({"PROFILE": "agents", "SHED_LATE": 0}, "serve"),
        ({"PROFILE": "trace-round1"}, "serve --max-num-batched-tokens 4096 --max-num-seqs 48"),
    ],
)
def test_a_profiles_policy_falls_back_on_an_unpatched_vllm(path, variables, arguments):
    result = run_tool("serve", PATH=path, PYTHONPATH=stock_tree("0.24.0"), **variables)
    assert " ".join(json.loads(result.stdout)["arguments"]) == arguments
    assert re.search("WARNING: .* falls back to stock: .* not patched", result.stderr)


@pytest.mark.parametrize("own", [{"PREFILL_POLICY": "adaptive"}, {"TARGET_ITL_MS": 50}])
def test_the_users_own_adaptive_is_refused_on_an_unpatched_vllm(path, own):
    variables = {"PYTHONPATH": stock_tree("0.24.0"), "PREFILL_DEFAULT_PROFILE": "adaptive"}
    result = run_tool("serve", PATH=path, **variables | own)
    assert result.returncode == 2
    assert "the adaptive policy needs the patch" in result.stderr


def test_recording_is_refused_on_an_unpatched_vllm(path):
    result = run_tool("serve", PATH=path, PYTHONPATH=stock_tree("0.24.0"), RECORD_TRACE="/traces")
    assert result.returncode == 2
    assert "RECORD_TRACE=/traces (environment) needs the patch" in result.stderr


def test_unpatched_vllm_gets_only_its_own_flags(path):
    result = run_tool(
        "serve",
        PATH=path,
        PYTHONPATH=stock_tree("0.24.0"),
        PROFILE="trace-round1",
        MAX_NUM_PARTIAL_PREFILLS=1,
    )
    assert " ".join(json.loads(result.stdout)["arguments"]) == (
        "serve --max-num-batched-tokens 4096 --max-num-seqs 48 --long-prefill-token-threshold 0"
    )


@pytest.mark.parametrize("version", ["0.24.0", "0.36.0"])
def test_no_engine_flag_is_mistaken_for_an_abbreviation(version):
    source = (stock_tree(version) / "vllm/engine/arg_utils.py").read_text()
    flags = set(re.findall(r'"(--[a-z][a-z0-9-]+)"', source))
    assert "--data-parallel-size-local" in flags
    assert {flag for flag in flags - KNOWN_FLAGS if full_name(flag)} <= {
        "--device-memory-utilization"
    }
