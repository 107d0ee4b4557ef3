import pytest

from tests.launch.helpers import plan, run_tool


@pytest.mark.parametrize("arguments", ["--api-key k --hf-token t", "--api_key=k --hf-tok=t"])
def test_single_secrets_move_to_the_environment(arguments):
    launch = plan(arguments, MODEL="m", VLLM_API_KEY="older")
    assert launch.command == ["vllm", "serve", "m"]
    assert (launch.environ["VLLM_API_KEY"], launch.environ["HF_TOKEN"]) == ("k", "t")


@pytest.mark.parametrize("words", [["--api-key", "a", "b"], ["--hf-token"]])
def test_what_a_variable_cannot_hold_stays(words):
    assert plan(" ".join(words), MODEL="m").command[3:] == words


def test_a_typed_key_still_beats_the_config_files(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("api-key: older\n")
    assert plan(f"--config {config} --api-key k", MODEL="m").command[-2:] == ["--api-key", "k"]


def test_a_key_loses_its_line_ending():
    launch = plan(MODEL="m", VLLM_API_KEY="k\r\n")
    assert (launch.environ["VLLM_API_KEY"], launch.settings.notes) == ("k", [])


def test_an_empty_key_is_announced():
    launch = plan(MODEL="m", VLLM_API_KEY="", HF_TOKEN="")
    assert launch.environ == {"MODEL": "m"}
    assert launch.settings.notes == ["VLLM_API_KEY is empty, so the server asks for no key"]


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["--api-key", "s3cret", "s3cret2", "--hf_token=s3cret"], {}),
        (["--api-key", "s3cret", "s3cret2"], {"PROFILE": "mixed"}),
        ([], {"EXTRA_ARGS": "--api-key s3cret", "HF_TOKEN": "s3cret"}),
    ],
)
def test_print_shows_no_secret(arguments, variables):
    result = run_tool("serve", "--print", "m", *arguments, **variables)
    assert "REDACTED" in result.stdout
    assert "s3cret" not in result.stdout + result.stderr


def test_a_broken_config_file_is_not_quoted(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("api-key: 's3cret\n")
    result = run_tool("serve", "--config", config, MODEL="m")
    assert "not valid YAML" in result.stderr
    assert "s3cret" not in result.stderr
