"""Cached sessions keep their place, and the host tier's hits count."""

from dataclasses import replace
from statistics import median
from unittest.mock import Mock

import pytest
from vllm._prefill.features import session_room
from vllm._prefill.features.sessions import Sessions
from vllm._prefill.verdict import retry_after_s

from benchmarks.quality.regret.bound import beside_stock
from patcher.lab.sim.cost import REFERENCE, REFERENCE_HYBRID
from patcher.lab.sim.run import Simulation
from patcher.lab.workload import load_trace
from tests.policy.on_vllm.harness import DENSE, UNHURRIED, Server, adaptive

SMALL = replace(DENSE, max_model_len=30_000, kv_tokens=50_000)


def turn(server, session, number, first_length=20_000):
    length = first_length + 300 * number
    return server.submit(f"{session}-{number}", length, output=3, prefix=[session] * length)


def with_two_sessions(wait_s=30, lengths=(20_000, 20_000), pauses=(2, 2, 2), **arguments):
    """At the usual lengths they fill the cache. Their last pause is just over."""
    server = Server(SMALL, 16384, **adaptive(), max_cold_wait_s=wait_s, **arguments)
    for number, pause_s in enumerate(pauses):
        for session, length in enumerate(lengths, 1):
            turn(server, session, number, length)
        server.run()
        server.step()
        server.now += pause_s
    return server


def sessions_of(server):
    return server.policy.planner.feature(Sessions).room


def test_a_cold_prompt_waits_while_sessions_come_back_and_a_small_one_does_not(mode):
    server = with_two_sessions(**mode)
    server.submit("cold", 20_000)
    server.submit("small", 1000)
    turn(server, 1, 3)
    tokens = server.step()
    assert (tokens["small"], tokens["1-3"] < 400, "cold" in tokens) == (1000, True, False)
    assert server.reasons() == {"cold": "cold_wait"}
    report = server.policy.take_metrics()
    assert (report["held_requests"], report["cold_wait"]) == (1, 1)


def test_the_room_of_a_session_that_stays_away_is_given_up(mode):
    server = with_two_sessions(**mode)
    server.submit("cold", 20_000)
    assert server.step() == {}
    server.now += 12
    assert "cold" in server.step()


@pytest.mark.parametrize(("wait_s", "first"), [(12.2, "cold"), (60, "small")])
def test_one_that_is_let_go_is_passed_only_until_its_wait_ends(wait_s, first):
    server = with_two_sessions(wait_s)
    server.submit("cold", 20_000)
    assert server.step() == {}
    server.now += 12
    server.submit("small", 1000)
    assert next(iter(server.step())) == first


@pytest.mark.parametrize(("others", "is_held"), [(0, False), (1, True)])
def test_the_last_of_the_room_is_kept_while_other_prompts_wait(others, is_held):
    server = with_two_sessions(lengths=(15_000, 15_000))
    server.submit("cold", 3000)
    for number in range(others):
        server.submit(f"small {number}", 1000)
    assert ("cold" not in server.step()) == is_held


def test_the_room_that_sessions_grow_into_is_kept_and_a_prompt_that_fits_passes():
    server = with_two_sessions(lengths=(15_000, 15_000))
    server.submit("would leave none", 12_000)
    server.submit("fits", 3000)
    assert list(server.step()) == ["fits"]
    assert server.reasons() == {"would leave none": "cold_wait"}


@pytest.mark.parametrize(("session", "length", "is_held"), [(1, 23_000, False), (2, 29_900, True)])
def test_when_sessions_outgrow_the_room_the_larger_one_leaves(session, length, is_held):
    server = with_two_sessions(lengths=(20_000, 27_000))
    turn(server, session, 0, length)
    server.step()
    assert ("cold_wait" in server.reasons().values()) == is_held


@pytest.mark.parametrize(("tier", "outlasts"), [({}, False), ({"kv_offloading_size": 64}, True)])
def test_room_in_the_host_tier_is_kept_for_longer_pauses(tier, outlasts):
    server = with_two_sessions(pauses=(2, 2, 2, 30, 2), **tier)
    assert (sessions_of(server).keep_s > 30) == outlasts


def test_the_hold_follows_the_pauses_without_being_chosen_anew_at_each_return(monkeypatch):
    choose = Mock(wraps=session_room._best_keep_s)
    monkeypatch.setattr(session_room, "_best_keep_s", choose)
    pauses = [2] * 128 + [8] * 128
    server = with_two_sessions(lengths=(3000,), pauses=pauses[:1])
    for pause_s in pauses:
        turn(server, 1, 0, 3000)
        server.run()
        server.step()
        server.now += pause_s
    assert 8 < sessions_of(server).keep_s < 11
    assert choose.call_count < len(pauses) / 4


def test_nobody_is_held_past_the_wait(mode):
    server = with_two_sessions(wait_s=9, **mode)
    cold, arrived = server.submit("cold", 20_000), server.now
    for number in range(3, 30):
        for session in (1, 2):
            turn(server, session, number)
        for _ in range(6):
            server.step()
        if cold.num_computed_tokens:
            break
        assert server.now < arrived + 9
        server.now = min(server.now + 1, arrived + 9)
    assert cold.num_computed_tokens
    assert server.now >= arrived + 8.9


def test_a_prompt_that_was_never_held_is_not_passed_after_the_wait_either():
    server = Server(DENSE, 1024, **UNHURRIED, max_cold_wait_s=1)
    server.submit("long", 100_000)
    server.step()
    server.submit("early", 100)
    assert "early" in server.step()
    server.now += 1
    server.submit("late", 100)
    assert server.step() == {"long": 1024}


def test_nobody_is_held_where_requests_do_not_come_back():
    server = Server(SMALL, 16384, **adaptive(), max_cold_wait_s=30)
    for number in range(6):
        server.submit(str(number), 20_000, output=3)
        assert str(number) in server.step()
        server.run()


def test_the_host_tier_counts_as_room():
    server = with_two_sessions(kv_offloading_size=16)
    server.submit("cold", 20_000)
    assert "cold" in server.step()


def test_what_is_remembered_of_sessions_is_bounded(monkeypatch):
    monkeypatch.setattr(session_room, "_MOST_REMEMBERED", 8)
    server = Server(DENSE, 16384, **adaptive(), max_cold_wait_s=30)
    for number in range(40):
        server.submit(str(number), 600, output=2)
        server.run()
    server.step()
    known = sessions_of(server)
    assert (len(known._by_mark), len(known._unfinished)) == (8, 0)
    assert len(known._reserved) <= 8


def test_a_prompt_is_ranked_by_the_work_left_after_the_host_tiers_hit():
    server = Server(SMALL, 4096, **UNHURRIED, kv_offloading_size=16)
    for session in (1, 2, 3, 4):
        turn(server, session, 0)
        server.run()
    server.submit("cold", 12_000)
    server.step()
    evicted = turn(server, 1, 1)
    server.step()
    assert evicted.status.name == "WAITING_FOR_REMOTE_KVS"


@pytest.mark.long_run
def test_agents_that_outgrow_the_cache_get_more_and_quicker_turns_than_under_stock(stock):
    trace = load_trace("agents").paced(12, None, 160)
    machine = replace(REFERENCE, shape=replace(DENSE, max_model_len=100_000, kv_tokens=130_000))
    pair = beside_stock(trace, machine, "agents")
    jobs = (replace(pair.stock, arguments=pair.stock.arguments | stock(True)), pair.ours)
    theirs, ours = (
        [result.ttft_ms for result in Simulation(job).run().results if not result.failed]
        for job in jobs
    )
    assert len(ours) > len(theirs)
    assert median(ours) < median(theirs) / 4


@pytest.mark.long_run
@pytest.mark.slow
def test_on_a_hybrid_model_the_sessions_that_are_let_in_keep_their_states():
    trace = load_trace("agents").paced(32, None, 300)
    results = Simulation(beside_stock(trace, REFERENCE_HYBRID, "agents").ours).run().results
    later = [result for result in results if result.answered and result.arrival_s > 150]
    assert median(result.cached_tokens / result.prompt_tokens for result in later) > 0.8


def test_a_held_prompt_may_be_aborted_and_sent_again_under_its_id(mode):
    server = with_two_sessions(wait_s=20, **mode)
    server.submit("cold", 25_000)
    assert server.step() == {}
    server.abort("cold")
    again = server.submit("cold", 25_000, output=3)
    server.step()
    server.now += 20
    server.run()
    assert again.num_output_tokens == 3


def test_a_long_hold_on_an_idle_server_is_no_stall(mode):
    server = with_two_sessions(wait_s=60, pauses=(40, 40, 1), **mode)
    server.submit("cold", 25_000)
    until_s = server.now + 20
    while server.now < until_s:
        assert server.step() == {}
        server.now += 0.01


def test_under_shedding_a_cold_prompt_is_refused_and_not_held_past_its_target():
    server = with_two_sessions(target_ttft_ms=5000, shed_late=True)
    assert retry_after_s(server.submit("cold", 20_000).stop_reason)
    assert not turn(server, 1, 3).is_finished()
    patient = server.submit("patient", 20_000, extra_args={"target_ttft_ms": 60_000})
    server.step()
    assert not patient.is_finished() and server.reasons() == {"patient": "cold_wait"}
