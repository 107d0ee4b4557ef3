"""Run a built image on a Docker engine. Name it in TEST_IMAGE; no GPU is needed."""

import os

import docker
import pytest

from patcher import __version__

IMAGE = os.environ.get("TEST_IMAGE")
pytestmark = pytest.mark.skipif(
    not IMAGE,
    reason="needs a Docker engine, and TEST_IMAGE set to the name that `make image` built",
)


@pytest.fixture(scope="module")
def client():
    client = docker.from_env(timeout=300)
    yield client
    client.close()


def run_container(client, command, image=IMAGE, **options):
    container = client.containers.create(image, command, network_mode="none", **options)
    try:
        container.start()
        return container.wait()["StatusCode"], container.logs().decode()
    finally:
        container.remove(force=True)


@pytest.mark.parametrize("user", ["0", "2000:0"])
def test_check_passes_on_a_read_only_container(client, user):
    options = {"entrypoint": "vllm-prefill", "user": user, "read_only": True}
    status, log = run_container(client, ["patch", "--check"], **options)
    assert status == 0, log


def test_the_entrypoint_is_a_drop_in(client):
    status, log = run_container(client, ["--print", "m", "-tp", "2"], user="2000:0")
    assert (status, log.splitlines()[0]) == (0, "vllm serve m -tp 2")


def test_a_bad_value_stops_the_container(client):
    status, log = run_container(client, [], environment={"MAX_NUM_SEQS": "two"})
    assert status == 2
    assert "MAX_NUM_SEQS is 'two'" in log


def test_the_healthcheck_fails_without_a_server(client):
    config = client.images.get(IMAGE).attrs["Config"]
    assert config["Labels"]["org.opencontainers.image.version"] == __version__
    status, log = run_container(client, [], entrypoint=config["Healthcheck"]["Test"][1:])
    assert status == 1
    assert "no `vllm serve` is running" in log
