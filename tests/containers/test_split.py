"""The split example's containers. With no GPU, its two nodes run without NIXL."""

import pytest

from .project import wait_until
from .servers import NO_GPU, with_no_model

pytestmark = [pytest.mark.containers, pytest.mark.slow]

FILES = "compose.yaml:examples/split-prefill-decode.yaml:compose.override.yaml"


def processes(project, service):
    """The ids of those that the container can see, and that are servers."""
    found = project.container(service).exec_run(["sh", "-c", "grep -la serv[e] /proc/*/cmdline"])
    return set(found.output.split())


def test_the_nodes_share_processes_and_each_checks_and_restarts_only_itself(project, bases):
    with_no_model(project, bases.official("0.36.0"))
    arguments = (project.folder / ".env").read_text().split("EXTRA_ARGS=")[1].splitlines()[0]
    # On its own port, a node that took the other's process would probe the wrong one.
    nodes = {
        name: NO_GPU | {"environment": {"EXTRA_ARGS": arguments, "PORT": port}}
        for name, port in (("vllm", 8001), ("decode", 8002))
    }
    small = {"build": {"args": {"PYTHON_IMAGE": bases.python()}}}
    project.override(**nodes, **{"pid-namespace": small})
    project.set(COMPOSE_FILE=FILES)
    project.type("docker compose up --detach --wait vllm decode")
    assert processes(project, "vllm") == processes(project, "decode")
    assert b"8002" in project.container("decode").exec_run(["vllm-prefill", "health"]).output

    decode_started = project.container("decode").attrs["State"]["StartedAt"]
    before = processes(project, "decode")
    project.container("vllm").exec_run(["sh", "-c", f"kill -9 {_lowest(before)}"])
    wait_until(lambda: project.container("vllm").attrs["RestartCount"] == 1)
    wait_until(lambda: project.health("vllm") == "healthy")
    assert project.container("decode").attrs["State"]["StartedAt"] == decode_started
    assert len(processes(project, "decode")) == len(before), "an orphan would keep its GPU"


def _lowest(paths):
    return min(int(path.split(b"/")[2]) for path in paths)
