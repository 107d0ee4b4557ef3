import sys

import pytest

from tests.deploy.openai_server import GOOD_LOG, LAUNCH, REPORT, openai_server
from tests.launch.helpers import run
from tests.launch.servers import serving


@pytest.fixture
def smoke(tmp_path):
    def check(log, server):
        (tmp_path / "log").write_text(log)
        with server as port:
            arguments = "--url", f"http://127.0.0.1:{port}", "--log", tmp_path / "log"
            return run(sys.executable, "-S", "docker/smoke.py", *arguments)

    return check


def test_passes(smoke):
    result = smoke(GOOD_LOG, openai_server())
    assert result.returncode == 0
    assert [line[:3] for line in result.stdout.splitlines()] == ["ok "] * 3


def test_a_profile_that_fell_back_passes_and_says_why(smoke):
    warning = "vllm-prefill: the profile's slots policy falls back to stock: no chunks.\n"
    stock = "vllm-prefill: policy=stock\n"
    result = smoke(LAUNCH + warning + stock, openai_server())
    assert (result.returncode, "no chunks" in result.stdout) == (0, True)
    assert smoke(warning + LAUNCH + stock, openai_server()).returncode == 1


def test_a_profiles_threshold_may_be_clamped_to_the_model(smoke):
    log = LAUNCH + REPORT.replace("24576", "8192")
    assert smoke(log, openai_server(model_length=8192)).returncode == 0
    assert smoke(log, openai_server()).returncode == 1


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (LAUNCH, "is this vLLM patched"),
        (GOOD_LOG + LAUNCH, "is this vLLM patched"),
        (LAUNCH + "vllm-prefill: policy=stock\n", "asked for policy=slots"),
        (LAUNCH + REPORT.replace("seqs=48", "seqs=256"), "asked for max_num_seqs=48"),
        ("vllm-prefill serve: vllm serve m\n" + REPORT, "asked for policy=stock"),
    ],
)
def test_wrong_knobs_fail(smoke, log, reason):
    result = smoke(log, openai_server())
    assert result.returncode == 1
    assert reason in result.stderr


def test_wrong_answers_fail(smoke):
    for reason, server in {
        "set VLLM_API_KEY": openai_server(key="k"),
        "the answer is empty": openai_server(content=""),
        "not in the OpenAI format": serving(lambda _: (200, "{}")),
        "/v1/models at": serving(lambda _: (200, "<html>")),
    }.items():
        result = smoke(GOOD_LOG, server)
        assert result.returncode == 1
        assert result.stderr.startswith("FAILED")
        assert reason in result.stderr
