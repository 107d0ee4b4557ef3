import pytest

from patcher.errors import UserError
from patcher.serve.knobs.fleet import COMPOSE_REPLICAS, Fleet
from patcher.serve.knobs.saving import save_knobs
from tests.deploy.test_tune import services

ROUTER = ("-f", "compose.yaml", "-f", "compose/router.yaml")


def started(project):
    """The router's words, and the GPUs of each server that it names."""
    stack = services(project, *ROUTER)
    router = stack.pop("router")
    servers = {name: each for name, each in stack.items() if each.get("scale") != 0}
    words = router["command"]
    assert words[words.index("--worker-urls") + 1 :] == [f"http://{name}:8000" for name in servers]
    assert [port["host_ip"] for port in router["ports"]] == ["127.0.0.1"]
    assert not any("ports" in each for each in stack.values())
    assert len({each["image"] for each in stack.values()}) == 1
    return " ".join(words), [s["environment"]["CUDA_VISIBLE_DEVICES"] for s in servers.values()]


def test_two_replicas_by_default(project):
    words, gpus = started(project)
    assert gpus == ["0", "1"]
    assert "--policy cache_aware" in words


def test_compose_runs_the_saved_fleet(project):
    for replicas in (COMPOSE_REPLICAS, 3):
        save_knobs(project / ".env", {}, overwrite=True, fleet=Fleet("m", 2, replicas, "random"))
        words, gpus = started(project)
        assert gpus == [f"{2 * index},{2 * index + 1}" for index in range(replicas)]
        assert "--policy random" in words
    with pytest.raises(UserError, match="at most 8 replicas"):
        save_knobs(project / ".env", {}, overwrite=True, fleet=Fleet(replicas=9))
