"""The waiting queue keeps vLLM's contract, and no step walks it."""

from unittest import mock

import pytest
from vllm._prefill.step.queue import WaitingQueue

from tests.policy.on_vllm.harness import DENSE, UNHURRIED, Server, adaptive, slots


def test_it_iterates_in_order_of_arrival_and_looking_changes_nothing():
    server = Server(**UNHURRIED)
    for length in (9000, 100, 3000):
        server.submit(str(length), length)
    waiting = server.scheduler.waiting
    for _ in range(2):
        assert (bool(waiting), len(waiting)) == (True, 3)
        assert [request.request_id for request in waiting] == ["9000", "100", "3000"]
        assert waiting.peek_request().request_id == "9000"


@pytest.mark.parametrize("knobs", [adaptive(), slots(4, 1, 100)], ids=["adaptive", "slots"])
@pytest.mark.parametrize("shared", [0, 256])
def test_a_step_moves_few_requests_however_many_age_or_are_released_together(knobs, shared):
    server = Server(DENSE, 128, **knobs)
    for number in range(1500):
        server.submit(str(number), 300, prefix=[1] * shared)
    with mock.patch.object(WaitingQueue, "put", autospec=True, side_effect=WaitingQueue.put) as put:
        for _ in range(30):
            put.reset_mock()
            server.step()
            server.now += 100
            assert put.call_count < 300
    assert server.finished


def test_a_noisy_price_does_not_keep_sorting_a_deep_queue():
    server = Server(DENSE, 1024, **adaptive(None))
    for number in range(1500):
        server.submit(str(number), 3000)
    costs = [server.cost.scaled(factor) for factor in (1, 2)]
    sort = WaitingQueue.start_reordering
    with mock.patch.object(
        WaitingQueue, "start_reordering", autospec=True, side_effect=sort
    ) as sorts:
        for step in range(200):
            server.cost = costs[step // 20 % 2]
            server.step()
    assert sorts.call_count == 1


def moves_in_each_step(server, steps):
    with mock.patch.object(WaitingQueue, "put", autospec=True, side_effect=WaitingQueue.put) as put:
        for _ in range(steps):
            put.reset_mock()
            server.step()
            yield put.call_count


def test_a_new_price_reaches_a_deep_queue_over_several_steps_and_starts_nobody_early():
    server = Server(DENSE, 1024, **adaptive(None))
    server.cost = server.cost.scaled(3)
    for number in range(1500):
        server.submit(str(number), 3000)
    for moves in moves_in_each_step(server, 40):
        assert moves < 300 and len(server.partial()) <= 1
    planner = server.policy.planner
    assert planner.price.per_token > 50e-6
    assert {r.prefill_state.wait.price for r in server.scheduler.waiting} == {planner.price}


@pytest.mark.parametrize("order", ["fcfs", "priority"])
@pytest.mark.parametrize("steps_under_the_policy", [1, 30])
def test_a_switch_takes_over_a_deep_queue_over_several_steps(order, steps_under_the_policy):
    server = Server(DENSE, 1024, scheduling_policy=order, **slots(2))
    guard, config = server.guard, server.policy.planner.config
    guard._run(None)
    for number in range(1500):
        server.submit(str(number), 100)
    guard._run(config)
    server.abort("1400")
    server.submit("late", 100)
    assert len(server.scheduler.waiting) == len(set(server.scheduler.waiting)) == 1500
    assert max(moves_in_each_step(server, steps_under_the_policy)) < 300
    guard._run(None)
    server.run()
    served = [name for name in server.finished if name != "1400"]
    assert served == [name for name in server.requests if name != "1400"]
