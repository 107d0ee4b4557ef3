"""vLLM's own host-memory tier, on the modelled link."""

from dataclasses import replace

import pytest

from patcher.lab.sim.job import Job
from patcher.lab.sim.run import Simulation
from tests.policy.on_vllm.adaptive.cases import Traffic, machine
from tests.policy.on_vllm.harness import DENSE, Server

TOKENS_PER_GIB = 2**30 // 131_072
SMALL = machine(shape={"kv_tokens": 12_000})


def return_after_eviction(gib, on=SMALL, **arguments):
    """The result of a prompt that comes again after another has taken the whole cache."""
    traffic = Traffic()
    first = traffic.add("first", 0, TOKENS_PER_GIB + 1, 2)
    traffic.add("other", 10, on.shape.max_model_len - 10, 2)
    traffic.add("again", 20, TOKENS_PER_GIB + 1, 2, continues=first)
    job = Job(traffic.trace(), on, {"kv_offloading_size": gib} | arguments)
    return Simulation(job).run().results[-1]


def test_an_evicted_prompt_comes_back_at_the_links_speed(mode):
    result = return_after_eviction(4, **mode)
    assert result.cached_tokens == TOKENS_PER_GIB
    last_token_s = SMALL.cost.step_seconds([1], [TOKENS_PER_GIB])
    assert result.ttft_ms / 1e3 == pytest.approx(2**30 / 25e9 + last_token_s, abs=0.003)


@pytest.mark.parametrize("gib", [None, 1.25])
def test_without_room_in_the_tier_it_is_computed_again(gib):
    assert return_after_eviction(gib).cached_tokens < 100


def test_smaller_tokens_make_the_same_tier_hold_more():
    half = replace(SMALL, kv_bytes_per_token=131_072 // 2)
    assert return_after_eviction(1.25, half).cached_tokens == TOKENS_PER_GIB


def test_the_harness_runs_the_tier_too(mode):
    server = Server(
        replace(DENSE, kv_tokens=4096, max_model_len=4096), kv_offloading_size=2, **mode
    )
    shared = list(range(2048))
    for name, length, prefix in (("first", 2049, shared), ("other", 4000, ())):
        server.submit(name, length, output=3, prefix=prefix)
        server.run()
    server.submit("again", 2049, prefix=shared)
    assert sum(step.get("again", 0) for step in server.run()) == 1
