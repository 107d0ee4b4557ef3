"""Real weights, served from the image that the Dockerfile builds, as Compose starts it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from .project import wait_until
from .servers import answer, pieces, with_real_weights

pytestmark = pytest.mark.containers

KEY, TOKEN = "key-7c1f0e55a9d3", "hf_token2b8d41e6c07f"
QUESTION = "The capital of France is"


@pytest.fixture(scope="module")
def built(shared_project, bases):
    with_real_weights(shared_project, bases.cpu())
    shared_project.set(VLLM_API_KEY=KEY, HF_TOKEN=TOKEN)
    shared_project.client.headers["Authorization"] = f"Bearer {KEY}"
    shared_project.build("make image check CPU=1")
    return shared_project


@pytest.fixture
def served(built):
    built.type("make up CPU=1")
    return built


def test_it_serves_under_adaptive(served):
    assert "ok knobs: policy=adaptive" in served.type("make smoke CPU=1")
    assert "Paris" in answer(served.client, QUESTION)
    assert served.metric("vllm:prefill_policy_timed_steps_total") > 0
    assert served.metric("vllm:prefill_policy_fallbacks_total") == 0
    [[published]] = filter(None, served.container().ports.values())
    assert published["HostIp"] == "127.0.0.1"


def test_a_bad_setting_is_named_once_and_leaves_the_server_running(served):
    running = served.container().attrs["State"]["StartedAt"]
    code, output = served.attempt("MAX_NUM_SEQS=two make up CPU=1")
    assert code
    assert output.count("MAX_NUM_SEQS is 'two'") == 1
    assert "Traceback" not in output
    assert served.container().attrs["State"]["StartedAt"] == running
    assert served.answers()


def kill_the_engine(project):
    find = "p for p in psutil.process_iter() if 'EngineCore' in p.name()"
    code = f"import psutil; [engine] = ({find}); engine.send_signal({signal.SIGKILL.value})"
    assert project.container().exec_run(["python3", "-c", code]) == (0, b"")


@pytest.mark.parametrize("deaths", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_a_dead_engine_comes_back(served, deaths):
    container = served.container()
    before = container.attrs["RestartCount"]
    for death in range(1, deaths + 1):
        kill_the_engine(served)
        wait_until(lambda n=before + death: served.container().attrs["RestartCount"] == n)
        wait_until(served.answers)
        assert "Paris" in answer(served.client, QUESTION)
    assert served.container().id == container.id


def test_a_stop_lets_a_stream_finish_and_turns_new_requests_away(served):
    stream = pieces(served.client, QUESTION, 200)
    next(stream)
    with ThreadPoolExecutor(2) as threads:
        rest = threads.submit(list, stream)
        stopping = threads.submit(served.type, "docker compose stop")
        wait_until(lambda: not served.answers())
        assert served.client.get("/health").status_code == 503
        late = {"prompt": QUESTION, "stream": True}
        assert served.client.post("/v1/completions", json=late).status_code == 503
        assert not rest.done()
        assert rest.result()
        stopping.result()
    state = served.container().attrs["State"]
    assert (state["Status"], state["ExitCode"]) == ("exited", 0)
    assert "Traceback" not in served.log().rpartition("vllm-prefill: policy=")[2]


@pytest.mark.slow
def test_no_secret_is_in_a_layer_a_log_or_a_volume(served):
    served.type("make smoke CPU=1")
    container = served.container()
    for secret in (KEY, TOKEN):
        assert secret in str(container.attrs["Config"]["Env"])
        assert secret not in served.log()
        found = container.exec_run(["grep", "-rlF", secret, "/var/cache/vllm-prefill", "/traces"])
        assert found == (1, b"")
    # The label is in the image, so it shows that the search can find something.
    label = "vLLM with concurrent partial prefills"
    search = f"grep -aoF -e {KEY} -e {TOKEN} -e '{label}'"
    found = served.type(f"docker save {container.image.id} | {search}")
    assert set(found.splitlines()) == {label}


@pytest.mark.slow
def test_what_only_vllm_refuses_fails_make_up_and_stops_the_container(built):
    code, output = built.attempt("EXTRA_ARGS=--no-such-flag make up CPU=1")
    assert code
    assert "unrecognized arguments: --no-such-flag" in output
    assert built.container().status == "exited"
    assert built.container().attrs["RestartCount"] <= 1
