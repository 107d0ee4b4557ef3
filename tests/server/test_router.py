"""vllm-router, with the flags of compose/router.yaml, before two whole servers without a model."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.server.serving import REPOSITORY, Server
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.job import Job
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import load_trace

from .official import MODEL, burst_of_prompts, client_of, official_server, warm_up

pytestmark = [pytest.mark.server, pytest.mark.slow]

FLAGS = "--prefill-policy adaptive --target-itl-ms 1000 --shed-late"
FLAGS += " --target-ttft-ms 600000 --min-target-ttft-ms 1"
ANSWERED = "vllm:request_success_total"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextlib.contextmanager
def router_before(replicas, policy, folder):
    shipped = (REPOSITORY / "compose/router.yaml").read_text()
    settings = re.findall(r"(--(?:cb|health|worker-startup)-[\w-]+) (\d+)", shipped)
    assert settings
    port = free_port()
    command = [sys.executable, "-m", "vllm_router.launch_router", "--policy", policy]
    command += ["--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += [word for setting in settings for word in setting]
    command += ["--worker-urls", *(replica.url for replica in replicas)]
    with (folder / "router.log").open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | {"NO_PROXY": "*"}
        )
    router = Server(f"http://127.0.0.1:{port}", process.pid, folder / "router.log")

    def is_up():
        assert process.poll() is None, router.log
        with contextlib.suppress(OSError), router.open("/health"):
            return True

    try:
        router.wait_until(is_up)
        yield router
    finally:
        process.kill()
        process.wait()


def answered_by_each(replicas, action):
    before = [replica.metric(ANSWERED) for replica in replicas]
    action()
    return [replica.metric(ANSWERED) - old for replica, old in zip(replicas, before, strict=True)]


def turn(client, session, number, **fields):
    """Each turn's prompt continues the one before."""
    prompt = f"{session} " * (200 + 20 * number)
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 2} | fields
    return client.post("/v1/completions", json=body, headers={"x-session-id": str(session)})


def check_sessions_stay(replicas, router):
    def converse(session):
        assert [turn(client, session, number).status_code for number in range(4)] == [200] * 4

    with client_of(router.url) as client:
        for session in range(100, 106):
            assert sorted(answered_by_each(replicas, lambda s=session: converse(s))) == [0, 4]


def check_refusals_move_for_a_while(replicas, router):
    def statuses_of_a_burst():
        responses = burst_of_prompts(client, 10, 6, {"x-session-id": "200"})
        statuses.extend(response.status_code for response in responses)

    def where_a_turn_goes():
        return answered_by_each(replicas, lambda: turn(client, 200, 0)).index(1)

    statuses = []
    with client_of(router.url) as client:
        home = where_a_turn_goes()
        answered = answered_by_each(replicas, statuses_of_a_burst)
        assert replicas[home].metric("vllm:prefill_policy_refusals_total") > 0
        assert 0 < answered[1 - home] < statuses.count(200)
        router.wait_until(lambda: where_a_turn_goes() == home, seconds=10)


def write_trace(path):
    """A long answer keeps one replica busy, and so sends a second conversation to the other."""
    first_turns = [(0, 800, [1, 2]), (1000, 2, [3, 4])]
    later_turns = [(1500 + 100 * n, 2, [3, 4] if n % 4 else [1, 2]) for n in range(16)]
    rows = (
        {"timestamp": ms, "input_length": 1536, "output_length": out, "hash_ids": [*ids, 10 + n]}
        for n, (ms, out, ids) in enumerate(first_turns + later_turns)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def check_shares(replicas, router, trace, simulated):
    command = [sys.executable, "-m", "patcher", "replay", trace, "--url", router.url]
    measured = answered_by_each(replicas, lambda: subprocess.run(command, check=True))
    assert sorted(measured) == sorted(simulated)


def check_a_killed_replica_fails_no_request(replicas, router):
    with client_of(router.url) as client:
        counts = answered_by_each(replicas, lambda: turn(client, 300, 0))
        os.killpg(replicas[counts.index(1)].pid, signal.SIGKILL)
        with ThreadPoolExecutor(4) as clients:
            later = clients.map(lambda n: turn(client, 300 + n % 4, n, stream=n < 20), range(40))
            assert [response.status_code for response in later] == [200] * 40


def test_a_fleet_of_two(tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl")
    policies = ("round_robin", "cache_aware")
    with Simulator("0.36.0", workers=1) as simulator:
        jobs = [Job(load_trace(str(trace)), REFERENCE, replicas=2, routing=p) for p in policies]
        shares = {p: run.routed for p, run in zip(policies, simulator.run_all(jobs), strict=True)}
    assert shares["round_robin"] != shares["cache_aware"]

    with (
        official_server("0.36.0", tmp_path / "a", FLAGS.split()) as a,
        official_server("0.36.0", tmp_path / "b", FLAGS.split()) as b,
    ):
        replicas = [a, b]
        for replica in replicas:
            with client_of(replica.url) as client:
                warm_up(client)
        with router_before(replicas, "round_robin", tmp_path) as router:
            check_shares(replicas, router, trace, shares["round_robin"])
        with router_before(replicas, "consistent_hash", tmp_path) as router:
            check_sessions_stay(replicas, router)
            check_refusals_move_for_a_while(replicas, router)
        with router_before(replicas, "cache_aware", tmp_path) as router:
            check_shares(replicas, router, trace, shares["cache_aware"])
            check_sessions_stay(replicas, router)
            check_a_killed_replica_fails_no_request(replicas, router)
