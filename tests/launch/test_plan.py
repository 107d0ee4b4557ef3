import shlex

import pytest

from patcher.errors import UserError
from patcher.serve.knobs.table import LONG_SLOTS, SEQUENCES
from tests.launch.helpers import plan, planned


@pytest.mark.parametrize("environ", [{}, {"PROFILE": "stock"}, {"PROFILE": "", "PORT": " "}])
def test_without_settings_nothing_is_touched(environ):
    arguments = "m --max_num_seqs=two --config=missing.yaml --api-key k -tp 2"
    launch = plan(arguments, **environ, VLLM_API_KEY="")
    assert launch.command == ["vllm", "serve", *shlex.split(arguments)]
    assert launch.environ == {**environ, "VLLM_API_KEY": ""}


def test_a_profile_becomes_flags_that_may_yield():
    assert planned("m --enforce-eager", PROFILE="trace-round1", MAX_NUM_SEQS="8") == (
        "m --max-num-batched-tokens 4096 --max-num-seqs 8 --max-num-partial-prefills 2 "
        "--max-long-partial-prefills 2 --long-prefill-token-threshold 24576 --prefill-policy slots "
        "--prefill-profile-knobs max_num_batched_tokens,max_num_partial_prefills,"
        "max_long_partial_prefills,long_prefill_token_threshold,prefill_policy --enforce-eager"
    )


def test_server_variables():
    assert planned(
        MODEL='"org/my model"\r',
        MAX_MODEL_LEN="32K",
        GPU_MEMORY_UTILIZATION="0.8",
        PORT="9000",
        TENSOR_PARALLEL_SIZE="2",
        DATA_PARALLEL_SIZE="4",
        SHUTDOWN_TIMEOUT="0",
    ) == (
        "'org/my model' --max-model-len 32768 --gpu-memory-utilization 0.8 --port 9000 "
        "--tensor-parallel-size 2 --data-parallel-size 4 --shutdown-timeout 0"
    )


@pytest.mark.parametrize(
    "spelling",
    [
        "--tensor-parallel-size 4",
        "--tensor-parallel-size=4",
        "--tensor_parallel_size 4",
        "--tensor-par 4",
        "-tp 4",
        "-tp=4",
        "-tp 8 --tensor-parallel-size 4",
    ],
)
def test_every_spelling_beats_the_variable(spelling):
    assert planned(f"m {spelling}", TENSOR_PARALLEL_SIZE="2") == "m --tensor-parallel-size 4"


@pytest.mark.parametrize("arguments", ["mine", "--model mine", "--model=mine"])
def test_a_given_model_beats_the_variable(arguments):
    assert planned(arguments, MODEL="other") == "mine"


def test_the_model_may_follow_a_flag():
    assert planned("--port 1 mine --seed 2", MODEL="other") == "mine --port 1 --seed 2"


def test_flags_that_only_look_alike_are_left_alone():
    others = "--data-parallel-size-local 2 --config-format hf --model-impl auto --max-num 1 -q fp8"
    assert planned(others, MODEL="m") == f"m {others}"


@pytest.mark.parametrize("length", ["auto", "-1"])
def test_automatic_model_length(length):
    assert planned(f"--max-model-len {length}", MODEL="m") == "m --max-model-len auto"


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("--seed 1\r", "--seed 1"),
        ('"--seed 1 --dtype half"', "--seed 1 --dtype half"),
        ("'--seed=1 --dtype=half'", "--seed=1 --dtype=half"),
        ("""'--hf-overrides={"a": 1}'""", """'--hf-overrides={"a": 1}'"""),
        ("--served-model-name '$(id); *' a#b", "--served-model-name '$(id); *' 'a#b'"),
        ("--max-num-seqs 1K", "--max-num-seqs 1024"),
    ],
)
def test_extra_args_are_split_but_never_run(extra, expected):
    assert planned("m", EXTRA_ARGS=extra) == f"m {expected}"


def test_extra_args_rank_between_variables_and_typed_arguments():
    assert planned("m", EXTRA_ARGS="--port 2", PORT="1") == "m --port 2"
    assert planned("m --port 3", EXTRA_ARGS="--port 2", PORT="1") == "m --port 3"


@pytest.mark.parametrize("separator", [" ", "="])
def test_a_config_file_counts_as_command_line(tmp_path, separator):
    config = tmp_path / "vllm.yaml"
    config.write_text(
        "model: m\nmax_num_seqs: 8\nmax-num-partial-prefills: 1\nenable-prefix-caching: false\n"
    )
    launch = plan(f"--config{separator}{config}", PROFILE="trace-round1", MAX_NUM_SEQS="9")
    assert launch.command[2] == "m"
    assert launch.command[-2:] == ["--config", str(config)]
    assert "--max-num-seqs" not in launch.command
    assert (launch.settings.value(SEQUENCES), launch.settings.value(LONG_SLOTS)) == (8, 1)
    assert any("no-enable-prefix-caching: true" in note for note in launch.settings.notes)


def test_typed_arguments_beat_the_config_file(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("port: 1\n")
    assert planned(f"--port 2 --config {config}", MODEL="m") == f"m --port 2 --config {config}"


@pytest.mark.parametrize(
    ("arguments", "environ", "message"),
    [
        ("--max-num-seqs -1", {}, r"--max-num-seqs \(MAX_NUM_SEQS\) is '-1'"),
        ("--max-num-seqs --seed 1", {}, "--max-num-seqs needs a value"),
        ("--config missing.yaml", {}, "missing.yaml cannot be read"),
        ("--config a.json", {}, "named .yaml"),
        ("--config a.yaml --config b.yaml", {}, "once"),
        ("", {"PORT": "70000"}, "PORT is '70000'"),
        ("", {"GPU_MEMORY_UTILIZATION": "90"}, "at most 1"),
        ("", {"MODEL": "--seed"}, "MODEL is"),
        ("", {"EXTRA_ARGS": "--a 'b"}, "EXTRA_ARGS cannot be split"),
        ("--max-model-len 4K", {"LONG_PREFILL_TOKEN_THRESHOLD": "8K"}, "to 4096 or less"),
    ],
)
def test_bad_input(arguments, environ, message):
    with pytest.raises(UserError, match=message):
        plan(arguments, PROFILE="trace-round1", **environ)


def test_a_profiles_threshold_is_left_for_vllm_to_clamp():
    assert "threshold 24576" in planned(PROFILE="trace-round1", MAX_MODEL_LEN="4K")
