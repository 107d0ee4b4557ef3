import json
import sys
import tempfile
from pathlib import Path

import pytest

from patcher.errors import UserError
from patcher.serve.gaudi.variables import BUCKET_FILE, MEANINGS
from patcher.serve.launch.gaudi import write_buckets
from tests.gaudi.helpers import read_file
from tests.launch.helpers import RECORDER, plan, run, run_tool, write_program

LENGTHS = {
    "VLLM_DECODE_SEQ_MIN": "512",
    "VLLM_DECODE_SEQ_MAX": "1536",
    "VLLM_DECODE_SEQ_STEP": "128",
}
LIMITS = {"MAX_MODEL_LEN": "8K", "MAX_NUM_SEQS": "32", "MAX_NUM_BATCHED_TOKENS": "2K"}


def largest(arguments="", **variables):
    return read_file(plan(arguments, **LENGTHS | LIMITS | variables).buckets)[1][-1]


def test_vllm_gets_the_file_that_buckets_prints_and_none_of_the_variables(tmp_path):
    path = write_program(tmp_path / "bin/vllm", RECORDER).parent
    variables = LENGTHS | LIMITS | {"DECODE_BATCH_SIZES": "1,8", "KV_CACHE_TOKENS": "10k"}
    command = sys.executable, "-X", "importtime", "-m", "patcher", "serve"
    result = run(*command, PATH=path, TMPDIR=tmp_path, **variables)
    environ = json.loads(result.stdout)["environ"]
    assert Path(environ[BUCKET_FILE]).read_text() == run_tool("buckets", **variables).stdout
    assert not environ.keys() & MEANINGS.keys()
    assert environ["VLLM_CONTIGUOUS_PA"] == "false"
    assert "numpy" not in result.stderr


def test_print_shows_the_file_and_writes_none(tmp_path):
    result = run_tool("serve", "--print", TMPDIR=tmp_path, **LENGTHS | LIMITS)
    assert "(32, 1, range(128, 385, 32))" in result.stdout
    assert not list(tmp_path.iterdir())


def test_the_worst_case_follows_the_servers_own_arguments():
    assert largest() == (32, 32 * 64)
    assert largest("--max-num-seqs 40 --block_size=256") == (40, 40 * 32)
    assert largest(KV_CACHE_TOKENS="12800") == (32, 3 * 100)
    assert largest("--num-gpu-blocks-override 200", KV_CACHE_TOKENS="12800") == (32, 3 * 200)


@pytest.mark.parametrize("length", ["", "auto"])
def test_an_unknown_model_length_is_overshot(length):
    assert largest(MAX_MODEL_LEN=length)[1] > 32 * 10_000_000 / 128
    notes = plan(**LENGTHS | LIMITS | {"MAX_MODEL_LEN": length}).settings.notes
    assert "set MAX_MODEL_LEN to a number" in notes[0]


def test_the_lengths_alone_end_the_pass_through():
    with pytest.raises(UserError, match="set MAX_NUM_SEQS and MAX_NUM_BATCHED_TOKENS"):
        plan(**LENGTHS)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"VLLM_DECODE_SEQ_STEP": "0"}, "VLLM_DECODE_SEQ_STEP is '0'"),
        ({"VLLM_DECODE_SEQ_MIN": ""}, "also set VLLM_DECODE_SEQ_MIN"),
        ({"VLLM_CONTIGUOUS_PA": "1"}, "VLLM_CONTIGUOUS_PA is on"),
        ({BUCKET_FILE: "mine.txt"}, "both choose the buckets"),
    ],
)
def test_refusals(variables, message):
    with pytest.raises(UserError, match=message):
        largest(**variables)


def test_unused_variables_are_noted_and_kept_from_vllm():
    launch = plan(DECODE_BATCH_SIZES="1,8", VLLM_DECODE_SEQ_MIN="")
    assert (launch.buckets, launch.environ) == ([], {})
    assert "DECODE_BATCH_SIZES does nothing" in launch.settings.notes[0]


def test_nowhere_to_write(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(UserError, match="set TMPDIR"):
        write_buckets(["(1, 1, 4)"])


@pytest.fixture
def with_file(tmp_path):
    path = tmp_path / "buckets.txt"
    path.write_text("\n".join(plan(**LENGTHS | LIMITS).buckets))
    return LIMITS | {BUCKET_FILE: str(path)}


def test_a_generated_file_must_cover_the_server(with_file):
    launch = plan(**with_file)
    assert (launch.settings.notes, launch.environ["VLLM_CONTIGUOUS_PA"]) == ([], "false")
    assert "made for MAX_NUM_SEQS=32" in plan("--max-num-seqs 8", **with_file).settings.notes[-1]
    for arguments in ("--max-num-seqs 33", "--max-model-len 9K", "--block-size 256"):
        with pytest.raises(UserError, match="make the file again"):
            plan(arguments, **with_file)


def test_limits_that_a_profile_leaves_open_follow_the_file(with_file):
    unset = {"MAX_NUM_SEQS": "", "MAX_NUM_BATCHED_TOKENS": "", "PROFILE": "adaptive"}
    command = " ".join(plan(**with_file | unset).command)
    assert "--max-num-batched-tokens 2048 --max-num-seqs 32" in command


@pytest.mark.parametrize(
    "more", [{}, {"DECODE_BATCH_SIZES": "1,8"}, {"MAX_NUM_BATCHED_TOKENS": "64"}]
)
def test_limits_that_a_profile_leaves_open_are_those_that_buckets_assumes(more):
    variables = LENGTHS | {"MAX_MODEL_LEN": "8K", "PROFILE": "adaptive"} | more
    assert plan(**variables).buckets == run_tool("buckets", **variables).stdout.splitlines()


def test_any_other_file_only_has_to_be_readable(with_file):
    path = Path(with_file[BUCKET_FILE])
    path.write_text("(1, 1, 4)\n")
    assert plan("--max-num-seqs 99", **with_file).environ == with_file
    path.unlink()
    with pytest.raises(UserError, match="cannot be read"):
        plan(**with_file)
