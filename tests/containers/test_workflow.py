"""The README's steps and the manual's, typed with plain Compose, on real weights."""

import contextlib
import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.server.serving import CPU_ARGUMENTS, CPU_ENVIRONMENT
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.table import KNOBS
from tests.deploy.test_readme import commands

from .project import OWNER, wait_until
from .servers import answer, with_real_weights

pytestmark = [pytest.mark.containers, pytest.mark.slow]

SIX_KNOBS = {
    "MAX_NUM_BATCHED_TOKENS": 96,
    "MAX_NUM_SEQS": 6,
    "MAX_CUDAGRAPH_CAPTURE_SIZE": 24,
    "MAX_NUM_PARTIAL_PREFILLS": 3,
    "MAX_LONG_PARTIAL_PREFILLS": 2,
    "LONG_PREFILL_TOKEN_THRESHOLD": 200,
}
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    " ".join(f"Box {n} holds {7 * n % 11} apples." for n in range(60)) + " Box 3 holds",
    " ".join(f"{n} and {n} make {2 * n}." for n in range(40)) + " 40 and 40 make",
]
TRAFFIC = (
    "poisson:rate=1,prompt=20-80,output=4-8,requests=90+rate=0.1,prompt=300-500,output=4,requests=9"
)


@pytest.fixture(scope="module")
def checkout(shared_project, bases):
    with_real_weights(shared_project, bases.cpu())
    return shared_project


@contextlib.contextmanager
def in_foreground(project, command):
    """Ends it as Ctrl-C does."""
    with (project.folder.parent / f"{project.name}.log").open("a") as log:
        compose = project.start(f"exec env {command}", stdout=log, process_group=0)
    try:
        wait_until(lambda: compose.poll() is not None or project.answers(), 900)
        assert compose.poll() is None, f"`{command}` ended; see {log.name}"
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(compose.pid, signal.SIGINT)
        compose.wait(120)
        wait_until(lambda: all(each.status != "running" for each in project.containers()))


def answers_together(project):
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        return list(clients.map(lambda prompt: answer(project.client, prompt, 16), PROMPTS))


def logged_knobs(project):
    line = re.findall(r"vllm-prefill: (policy=.*)", project.log())[-1]
    return dict(re.findall(r"(\w+)=([\w.]+)", line))


@pytest.fixture(scope="module")
def unpatched_answers(checkout):
    variables = EnvFile(checkout.folder / ".env").variables()
    server = checkout.engine.containers.run(
        variables["BASE_IMAGE"],
        ["/model", "--max-model-len", "2K", *CPU_ARGUMENTS.split()],
        detach=True,
        environment=CPU_ENVIRONMENT | {"VLLM_NO_USAGE_STATS": "1"},
        labels={"com.docker.compose.project": checkout.name},
        ports={"8000/tcp": ("127.0.0.1", checkout.port)},
        shm_size="2g",
        volumes=[f"{checkout.folder}/configs/model:/model:ro"],
    )
    try:
        wait_until(checkout.answers)
        assert b"vllm-prefill" not in server.logs()
        return answers_together(checkout)
    finally:
        server.remove(force=True)


def test_plain_compose_builds_and_answers_as_the_base_does(checkout, unpatched_answers):
    with in_foreground(checkout, commands("up")[0]):
        assert logged_knobs(checkout)["policy"] == "adaptive"
        assert answers_together(checkout) == unpatched_answers


def test_the_six_knobs_reach_the_scheduler(checkout, unpatched_answers):
    variables = " ".join(f"{name}={value}" for name, value in SIX_KNOBS.items())
    with in_foreground(checkout, f"{variables} docker compose up"):
        asked = {name.lower(): str(value) for name, value in SIX_KNOBS.items()}
        # The model runner reads this one, and the scheduler does not.
        capture_size = asked.pop("max_cudagraph_capture_size")
        assert f"'max_cudagraph_capture_size': {capture_size}" in checkout.log()
        assert logged_knobs(checkout) == asked | {"policy": "slots"}
        assert answers_together(checkout) == unpatched_answers


def test_a_trial_its_verdict_and_a_restart_on_a_tuned_setting(checkout):
    with in_foreground(checkout, commands("up")[1]):
        url = checkout.client.base_url
        checkout.type(f"{sys.executable} -m patcher replay {TRAFFIC} --url {url}")
    checkout.type("docker compose down")  # The recording is in a volume, and outlives this.

    [compare] = commands("run")
    assert "too early" in checkout.type(f"{compare} --html trial.html").lower()

    secrets = (checkout.folder / ".env").stat()
    tune = "docker compose run --rm tune /traces --ttft-ms 2000 --tpot-ms 500 -o .env --force"
    checkout.type(f"{tune} --runs 12")
    assert (checkout.folder / ".env").stat().st_mode == secrets.st_mode
    if os.geteuid() == 0:
        written = [checkout.folder / ".env", checkout.folder / "trial.html"]
        assert [path.stat().st_uid for path in written] == [OWNER, OWNER]

    saved = EnvFile(checkout.folder / ".env").variables()
    tuned = {knob.name: saved[knob.variable] for knob in KNOBS if knob.variable in saved}
    assert saved["PROFILE"] == "stock"
    with in_foreground(checkout, "docker compose up"):
        logged = logged_knobs(checkout)
        logged["prefill_policy"] = logged["policy"]
        assert {name: logged[name] for name in tuned} == tuned
        assert answer(checkout.client, PROMPTS[0])


def test_a_user_who_is_not_root_serves_records_and_follows_a_live_profile(project, bases):
    with_real_weights(project, bases.cpu())
    user = {"user": "2000:0"}
    project.override(vllm=user, compare=user)
    project.set(COMPOSE_FILE="compose.yaml:compose/cpu.yaml:compose.override.yaml")
    project.set(LIVE_PROFILE="/configs/live.yaml", RECORD_TRACE="/traces")
    live = project.folder / "configs/live.yaml"
    live.write_text("target_itl_ms: 500\n")
    project.type("make image up smoke")
    assert project.container().exec_run(["id", "-u"]) == (0, b"2000\n")

    edited = live.with_name("edited")  # An editor replaces the file.
    edited.write_text("target_itl_ms: 250\n")
    edited.replace(live)
    wait_until(lambda: logged_knobs(project).get("target_itl_ms") == "250", 60)
    assert "Paris" in answer(project.client, PROMPTS[0])

    project.type("docker compose down")
    trace = "docker compose --progress quiet run --rm --entrypoint vllm-prefill compare trace"
    assert json.loads(project.type(f"{trace} /traces --json"))["requests"] == 2
