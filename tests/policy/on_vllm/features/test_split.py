"""Prefill and decode on separate servers."""

from statistics import fmean

import pytest

from patcher.lab.workload import load_trace
from tests.policy.on_vllm.harness import Server, slots

from .nodes import Node, Split

ADAPTIVE = {"prefill_policy": "adaptive"}
SHEDDING = ADAPTIVE | {"shed_late": True, "target_ttft_ms": 100}


def names(count):
    return [f"r{number}" for number in range(count)]


def prefill_all(trace, **arguments):
    """The short prompts' mean TTFT, and the time that all steps took."""
    node, waiting = Node("kv_producer", budget=8192, **arguments), list(trace.requests)
    while waiting or node.scheduler.has_unfinished_requests():
        if not node.scheduler.has_unfinished_requests():
            node.now = max(node.now, waiting[0].arrival_s)
        while waiting and waiting[0].arrival_s <= node.now:
            node.prefill(waiting[0].id, waiting.pop(0).prompt_tokens)
        node.step()
        node.read |= node.tickets.keys()
        node.tickets.clear()
    short = [request for request in trace.requests if request.prompt_tokens < 2000]
    return fmean(node.first_token_s[r.id] - r.arrival_s for r in short), sum(node.durations)


def test_a_prefill_node_serves_short_prompts_sooner_for_little_more_work(mode):
    trace = load_trace("mixed", seed=1).select(0, 80)
    (stock_s, stock_work_s), (ours_s, work_s) = (
        prefill_all(trace, **mode, **policy) for policy in ({}, ADAPTIVE)
    )
    assert ours_s < 0.4 * stock_s
    assert work_s < 1.03 * stock_work_s


def test_a_decode_nodes_backlog_is_only_what_it_will_compute(mode):
    split = Split(**ADAPTIVE, **mode)
    split.send(names(10), 8000, 10)
    remote_s = split.decode.backlog_s()
    split.decode.submit("local", 8000)
    assert 0 < remote_s < 0.01 * (split.decode.backlog_s() - remote_s)
    assert split.held_blocks() == [0, 0]


def test_a_claim_of_remote_kv_counts_for_nothing_without_a_connector():
    server = Server(**ADAPTIVE)
    server.submit("claims", 9000, extra_args={"kv_transfer_params": {"do_remote_prefill": True}})
    server.submit("short", 1000)
    assert server.step() == {"short": 1000, "claims": 3096}


def test_no_more_loads_start_than_there_are_sequences(mode):
    split = Split(decode={"seqs": 4}, **ADAPTIVE, **mode)
    node, most = split.decode, 0
    split.send(names(12), 1000, 10)
    for _ in range(100):
        node.step()
        requests = node.scheduler.requests.values()
        most = max(most, sum(request.num_computed_tokens > 0 for request in requests))
    assert most == 4
    assert node.generated == dict.fromkeys(names(12), 10)


@pytest.mark.parametrize(("policy", "preempts"), [({}, True), (ADAPTIVE, False)])
def test_loads_leave_the_answers_room_to_grow(policy, preempts, mode):
    split = Split(decode={"kv_tokens": 20_480}, **policy, **mode)
    split.send(names(40), 1000, 100)
    assert split.held_blocks() == [0, 0]
    assert bool(split.decode.preemptions()) == preempts


def test_a_prompt_that_fills_the_decode_node_is_loaded_all_the_same(mode):
    split = Split(decode={"kv_tokens": 8000}, **ADAPTIVE, **mode)
    split.send(names(2), 7950, 40)
    assert split.held_blocks() == [0, 0]
    assert split.decode.generated == dict.fromkeys(names(2), 40)


def test_slow_loads_are_no_stall():
    split = Split(decode={"seqs": 2, "load_steps": 200}, **ADAPTIVE)
    node = split.decode
    split.send(names(2), 1000, 2)
    node.step()
    node.submit("local", 100)
    for _ in range(200):
        assert node.step() == {}
        node.now += 0.1
    assert split.held_blocks() == [0, 0]
    assert "local" in node.finished


@pytest.mark.parametrize("policy", [ADAPTIVE, slots(2)], ids=["adaptive", "slots"])
def test_an_abort_on_the_decode_node_leaks_nothing_whenever_it_comes(policy, mode):
    split = Split(decode={"seqs": 2}, **policy, **mode)
    node, stages = split.decode, set()
    for steps in range(9):
        batch = [f"{name} after {steps}" for name in names(3)]
        split.send(batch, 1000, 20)
        assert split.prefill.free_blocks() < split.prefill.blocks
        for _ in range(steps):
            node.step()
        for name in batch:
            stages.add(node.requests[name].status.name)
            node.abort(name)
        assert split.held_blocks() == [0, 0]
    assert stages == {"WAITING", "WAITING_FOR_REMOTE_KVS", "RUNNING"}


def test_an_abort_on_the_prefill_node_leaks_nothing(mode):
    split = Split(prefill={"seqs": 2}, **ADAPTIVE, **mode)
    node = split.prefill
    node.prefill("passed", 30_000)
    node.step()
    node.prefill("running", 6000)
    node.prefill("waiting", 20_000)
    node.step()
    assert (node.partial(), len(node.scheduler.waiting)) == (["passed", "running"], 1)
    for name in node.requests:
        node.abort(name)
    assert split.held_blocks() == [0, 0]
    assert not node.tickets


def test_only_the_prefill_node_refuses_and_it_then_holds_nothing(mode):
    split = Split(prefill={"target_ttft_ms": 1000}, **SHEDDING, **mode)
    for node in (split.prefill, split.decode):
        for number in range(6):
            node.submit(f"so that steps are timed {number}", 2000, 3)
            node.run()
        node.submit("so that it is not idle", 10, 3)
    refused = [split.prefill.prefill("huge", 100_000), split.decode.submit("local", 9000)]
    split.send(["remote"], 9000, 5)
    assert split.held_blocks() == [0, 0]
    assert [request.status.name for request in refused] == ["FINISHED_ERROR"] * 2
    assert (list(split.prefill.tickets), split.decode.generated["remote"]) == (["remote"], 5)


def test_the_decode_node_holds_back_no_prompt_whose_blocks_wait_on_the_other(mode):
    split = Split(decode={"max_cold_wait_s": 60, "seqs": 10}, **ADAPTIVE, **mode)
    node = split.decode
    # As when returning sessions fill the cache.
    [sessions] = (each.room for each in node.policy.planner.features if hasattr(each, "room"))
    sessions.note_arrival = lambda *new, note=sessions.note_arrival: note(*new) or True
    split.send(["cold"], 1000, 50)
    split.send(["flex"], 1000, 50, service_tier="flex")
    assert node.policy.gauges()["held_requests"] == 0
    node.submit("local", 1000, 50)
    assert node.policy.gauges()["held_requests"] == 1
    node.step()
    assert node.loads.keys() >= {"cold"}
    node.step()
    assert node.loads.keys() == {"cold", "flex"}
    assert split.held_blocks() == [0, 0]
