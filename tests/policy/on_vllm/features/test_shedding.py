"""Shedding goes by present evidence, so nothing that is over makes it refuse."""

import random

import pytest

from patcher.policy.verdict import DECIDED_BY
from tests.policy.on_vllm.adaptive.test_adaptive import ROOMY
from tests.policy.on_vllm.engine.test_live import live  # noqa: F401 - a fixture
from tests.policy.on_vllm.harness import Server, adaptive

from .test_classes import FLEX, until

SHEDDING = adaptive(None) | {"shed_late": True, "target_ttft_ms": 2000}


def is_refused(request):
    return request.status.name == "FINISHED_ERROR"


def send(server, length, output=1, **fields):
    return server.submit(str(len(server.requests)), length, output, **fields)


def overload(server, gap_s, count, lengths, outputs, choices=1):
    """The TTFT of each accepted request, and how many were refused."""
    rng, due_s, waiting, ttfts = random.Random(0), server.now, {}, []
    refused = 0
    while count or waiting:
        while count and due_s <= server.now:
            length, prefix = rng.randint(*lengths), [100_000 + count]
            first = {"extra_args": {DECIDED_BY: str(len(server.requests))}}
            for _ in range(choices):
                output = rng.randint(*outputs)
                request = send(server, length, output, prefix=prefix * length, **first)
                refused += is_refused(request)
                waiting |= {} if is_refused(request) else {request: due_s}
            count, due_s = count - 1, due_s + rng.expovariate(1 / gap_s)
        if not server.scheduler.has_unfinished_requests():
            server.now = max(server.now, due_s)
        server.step()
        answered = [request for request in waiting if request.num_output_tokens]
        ttfts += [server.now - waiting.pop(request) for request in answered]
    return ttfts, refused


def share_in_time(ttfts, target_s=2):
    return sum(ttft <= target_s for ttft in ttfts) / len(ttfts)


def test_a_first_step_that_compiles_refuses_nobody(mode):
    server = Server(ROOMY, 8192, **SHEDDING, **mode)
    usual, server.cost = server.cost, server.cost.scaled(400)
    send(server, 20)
    server.run()
    server.cost = usual
    assert overload(server, 0.2, 40, (500, 3000), (50, 100))[1] == 0


def test_a_slow_spell_ends(mode):
    server = Server(ROOMY, 8192, **SHEDDING | {"target_ttft_ms": 800}, **mode)
    usual = server.cost
    for cost, count in ((usual, 10), (usual.scaled(3), 6)):
        server.cost = cost
        overload(server, 5, count, (11_000, 11_000), (5, 5))
    server.run()
    server.cost = usual
    assert overload(server, 3600, 40, (11_000, 11_000), (5, 5))[1] == 0


def test_an_idle_hour_is_not_counted_as_service(mode):
    server = Server(ROOMY, 8192, 16, **SHEDDING, **mode)
    overload(server, 0.1, 32, (500, 1500), (100, 300))
    server.run()
    server.now += 3600
    ttfts, refused = overload(server, 0.001, 24, (100, 200), (10, 20))
    assert (refused, is_refused(send(server, 100, **FLEX))) == (0, False)
    assert max(ttfts) < 0.4


@pytest.mark.parametrize("choices", [1, 8])
def test_refused_siblings_are_no_completions(choices, mode):
    server = Server(ROOMY, 8192, 64, **SHEDDING, **mode)
    ttfts, refused = overload(
        server, 0.012 * choices, 2400 // choices, (300, 900), (100, 400), choices
    )
    assert refused > 1000
    assert share_in_time(ttfts) >= 0.85


@pytest.mark.parametrize("stages", [2, 4])
def test_the_steps_of_a_pipeline_are_counted(stages):
    server = Server(ROOMY, 8192, 256, **SHEDDING, pipeline_parallel_size=stages)
    ttfts, refused = overload(server, 0.05, 400, (2000, 8000), (10, 30))
    assert refused > 100
    assert share_in_time(ttfts) >= 0.85


def test_a_live_budget_reaches_the_forecast(live):  # noqa: F811
    def in_time(server):
        ttfts, _ = overload(server, 0.05, 400, (1000, 3000), (10, 30))
        return len(ttfts) * share_in_time(ttfts)

    lowered = live(**SHEDDING)
    overload(lowered, 0.2, 20, (1000, 3000), (10, 30))
    until(lowered, lambda: not lowered.scheduler.requests)
    lowered.change("max_num_batched_tokens: 128\n")
    assert in_time(lowered) == pytest.approx(in_time(Server(ROOMY, 128, **SHEDDING)), rel=0.1)
