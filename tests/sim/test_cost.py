from dataclasses import replace

import pytest

from patcher.lab.sim.cost import REFERENCE, CostModel
from patcher.lab.sim.front_end import FrontEnd
from patcher.lab.workload import Request

COST = CostModel(1, 5, 10, 2, 100)


def test_a_decode_is_bound_by_memory_and_a_chunk_by_compute():
    assert COST.step_seconds([1], [9999]) == pytest.approx((1 + 5 + 1) / 1e3)
    assert COST.step_seconds([1000], [1500]) == pytest.approx((1 + 10 + 4) / 1e3)


@pytest.mark.parametrize(
    ("tokens", "extra_ms"), [([1, 1, 1], 0), ([9, 9, 9], 0), ([1, 1, 9], 2), ([1, 9, 9], 1)]
)
def test_mixing_costs_by_the_longest_decode(tokens, extra_ms):
    mixing, context = replace(COST, mixed_step_per_context_token_ns=1000), [1000, 2000, 3000]
    extra = mixing.step_seconds(tokens, context) - COST.step_seconds(tokens, context)
    assert extra == pytest.approx(extra_ms / 1e3)


@pytest.mark.parametrize(("tokens", "ms"), [(1, 0.995), (100, 63.21), (10_000, 100)])
def test_a_larger_batch_reads_more_experts_until_it_reads_all(tokens, ms):
    experts = replace(COST, expert_read_ms=100, expert_read_per_token_us=1000)
    extra = experts.step_seconds([tokens], [0]) - COST.step_seconds([tokens], [0])
    assert extra == pytest.approx(ms / 1e3, rel=1e-3)
    assert experts.scaled(2).step_seconds([tokens], [0]) == 2 * experts.step_seconds([tokens], [0])


def test_reading_the_weights_hides_no_serial_work():
    serial, step = replace(COST, serial_per_token_us=100, per_request_us=1000), ([1, 9], [0, 0])
    assert serial.step_seconds(*step) - COST.step_seconds(*step) == pytest.approx(3 / 1e3)


def requests(*arrivals):
    return [Request(str(time), time, 1000, 1, 0, 0) for time in arrivals]


def test_the_front_end_takes_prompts_in_turn_and_holds_tokens_meanwhile():
    cost = replace(COST, front_end_per_token_us=1000, request_latency_ms=500)
    front_end = FrontEnd(cost)
    assert list(map(front_end.receive, requests(0, 0.25, 10))) == [1.5, 2.5, 11.5]
    assert [front_end.delivery_s(time) for time in (0.1, 1, 2, 5, 11)] == [0.1, 1.5, 2.5, 5, 11.5]
    assert cost.alone_seconds(1000) == pytest.approx(1.5 + COST.step_seconds([1000], [0]))


def test_the_reference_has_no_front_end():
    front_end = FrontEnd(REFERENCE.cost)
    assert list(map(front_end.receive, requests(0, 0.3, 0.3))) == [0, 0.3, 0.3]
    assert [front_end.delivery_s(time) for time in (0.1, 0.3, 7)] == [0.1, 0.3, 7]
