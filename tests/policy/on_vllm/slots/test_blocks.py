"""Rule 5: hybrid models, whose chunks are whole blocks."""

import pytest

from tests.policy.on_vllm.harness import HYBRID, Server, slots


def long_prompts(count, budget, **arguments):
    server = Server(HYBRID, budget, **slots(count), **arguments)
    for name in "abcd"[:count]:
        server.submit(name, 27_000)
    return server


def test_one_block_for_two_slots_is_dealt_in_turns(mode):
    server = long_prompts(2, 2048, **mode)
    assert [server.step() for _ in range(4)] == [{"a": 1072}, {"b": 1072}] * 2
    assert server.reasons() == {"a": "block_alignment"}
    server.run()
    assert sorted(server.finished) == ["a", "b"]


def test_the_odd_block_is_used_and_alternates(mode):
    server = long_prompts(2, 4096, **mode)
    steps = [server.step() for _ in range(4)]
    assert steps == [{"a": 2144, "b": 1072}, {"a": 1072, "b": 2144}] * 2


@pytest.mark.parametrize("budget", [1100, 2200, 4096])
def test_four_slots_advance_alike_on_fewer_blocks(budget):
    server = long_prompts(4, budget)
    for _ in range(12):
        assert sum(server.step().values()) == budget // 1072 * 1072
    assert len({request.num_computed_tokens for request in server.requests.values()}) == 1


def test_a_prompt_that_fits_in_the_remainder_needs_no_slot():
    server = long_prompts(2, 4096)
    server.submit("short", 800)
    assert server.step() == {"a": 2144, "b": 1072, "short": 800}


def test_a_flood_of_short_prompts_cannot_starve_a_long_one(mode):
    server = Server(HYBRID, 2048, **slots(2), **mode)
    long = server.submit("long", 27_000)
    for number in range(200):
        server.submit(f"short-{number}", 300)
    for _ in range(10):
        server.step()
    assert long.num_computed_tokens >= 5 * 1072
