"""Two servers with no model behind the router, each in its own container, under steady load."""

import contextlib
import itertools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import pytest

from .project import wait_until
from .servers import NO_GPU, pieces, with_no_model

pytestmark = [pytest.mark.containers, pytest.mark.slow]

REPLICAS = ("vllm", "vllm-2")
CLIENTS, TOKENS = 4, 60
ANSWERED = "vllm:request_success_total"
# A cut link sends no reset, so only the client's patience ends a stream that was on it.
PATIENCE_S = 30
# The router gives a replica up after three health checks in a row have timed out.
NOTICED_S = 25


@dataclass
class Sent:
    at: float
    failure: str = ""


@pytest.fixture(scope="module")
def fleet(shared_project, bases):
    with_no_model(shared_project, bases.official("0.36.0"))
    router = {"build": {"args": {"PYTHON_IMAGE": bases.python()}}}
    shared_project.override(router=router, **dict.fromkeys(REPLICAS, NO_GPU))
    shared_project.set(TRIAL_MINUTES=120, ROUTER_POLICY="round_robin")
    shared_project.client.timeout = PATIENCE_S
    shared_project.type("make image up smoke ROUTER=1")
    shared_project.set(COMPOSE_FILE="compose.yaml:compose/router.yaml:compose.override.yaml")
    return shared_project


@contextlib.contextmanager
def steady_load(fleet):
    """Gives the list of requests, which is whole once the block ends."""
    sent, done, numbers = [], threading.Event(), itertools.count()

    def ask_again_and_again():
        while not done.wait(0.1):
            sent.append(request := Sent(time.monotonic()))
            try:
                list(pieces(fleet.client, f"{next(numbers) % 1000} " * 50, TOKENS))
            except (httpx.HTTPError, AssertionError) as error:
                request.failure = repr(error)

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(ask_again_and_again) for _ in range(CLIENTS)]
        try:
            wait_until_both_serve(fleet)
            yield sent
        finally:
            done.set()
    for client in clients:
        client.result()


def wait_until_both_serve(fleet):
    for name in REPLICAS:
        wait_until(lambda name=name: fleet.health(name) == "healthy")
        before = fleet.metric(ANSWERED, name)
        wait_until(lambda name=name, before=before: fleet.metric(ANSWERED, name) > before)


def wait_for_more(sent):
    enough = len(sent) + 10 * CLIENTS
    wait_until(lambda: len(sent) > enough)


def failures(sent, after=0.0):
    return [request.failure for request in sent if request.failure and request.at > after]


def test_a_trial_across_the_two_gives_one_verdict(fleet):
    def arms(name):
        return re.findall(r"trial: (stock|adaptive) for", fleet.log(name))

    with steady_load(fleet) as sent:
        wait_until(lambda: all(len(arms(name)) > 4 for name in REPLICAS))
        wait_for_more(sent)  # Until the last block is written.
    assert failures(sent) == []
    compare = "docker compose --progress quiet run --rm compare /traces --json"
    verdict = json.loads(fleet.type(compare))
    # A pair counts only if both replicas ran the same arms at the same times.
    assert (verdict["outcome"], verdict["pairs"]) == ("too early", 2)
    counted = [block["requests"] for block in verdict["blocks"] if block["counted"]]
    # Half of each block counts, so one replica's requests alone would be half as many.
    per_second = len(sent) / (sent[-1].at - sent[0].at)
    assert sum(counted) == pytest.approx(per_second * 4 * 16 / 2, rel=0.25)


def test_stopping_each_in_turn_fails_no_request(fleet):
    with steady_load(fleet) as sent:
        fleet.type("docker compose stop vllm-2")
        wait_for_more(sent)
        fleet.type("docker compose start vllm-2")
        wait_until_both_serve(fleet)
        for name in REPLICAS:
            fleet.type(f"docker compose up --detach --wait --no-deps --force-recreate {name}")
            wait_until_both_serve(fleet)
    assert failures(sent) == []


def test_a_kill_fails_only_the_requests_that_it_was_serving(fleet):
    with steady_load(fleet) as sent:
        victim = fleet.container("vllm-2")
        victim.kill()
        killed = time.monotonic()
        wait_for_more(sent)
        victim.start()
        wait_until_both_serve(fleet)
    assert failures(sent, after=killed) == []
    assert len(failures(sent)) <= CLIENTS


def test_a_replica_that_is_cut_off_is_routed_around_and_taken_back(fleet):
    network = fleet.engine.networks.get(f"{fleet.name}_default")
    with steady_load(fleet) as sent:
        victim = fleet.container("vllm-2")
        network.disconnect(victim)
        cut = time.monotonic()
        time.sleep(PATIENCE_S + 5)
        wait_for_more(sent)
        network.connect(victim, aliases=["vllm-2"])
        wait_until_both_serve(fleet)
    print([(round(each.at - cut, 1), each.failure) for each in sent if each.failure])
    assert failures(sent, after=cut + NOTICED_S) == []
    assert len(failures(sent)) <= CLIENTS


def test_stopping_the_whole_stack_lets_a_stream_finish(fleet):
    stream = pieces(fleet.client, "1 2 3", 2000)
    next(stream)
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(list, stream)
        fleet.type("docker compose stop")
        assert rest.result()
