import json
from pathlib import Path

import pytest

from patcher.lab.workload import load_trace
from patcher.lab.workload.describe import describe
from patcher.lab.workload.native import export_trace
from tests.workload.samples import jsonl, load, prompts_of, public_data, shape, shared_lengths

CASES = Path(__file__).parent / "cases"


def turn(t, blocks, **fields):
    return {"t": t, "type": "n", "in": 64 * len(blocks) + 5, "out": 9, "hash_ids": blocks, **fields}


def session(name, *requests, scope="local"):
    return {"id": name, "block_size": 64, "hash_id_scope": scope, "requests": requests}


def links(trace):
    return {r.id: (r.after, r.think_s) for r in trace.requests}


def test_a_kv_cache_tester_session():
    trace = load_trace(str(CASES / "agent_session.json"))
    assert links(trace) == {"session_a-t0": ((), 0), "session_a-t1": (("session_a-t0",), 8)}
    assert [r.prompt_tokens for r in trace.requests] == [200, 330]
    assert shared_lengths(prompts_of(trace)) == [192]


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), ("global", 128)])
def test_a_folder_of_sessions_keeps_its_order_and_the_scope_of_its_ids(tmp_path, scope, shared):
    for file, name in [("1.json", "z"), ("2.json", "a")]:
        document = session(name, turn(0, [1, 2]), scope=scope)
        (tmp_path / file).write_text(json.dumps(document, indent=2))
    trace = load_trace(str(tmp_path))
    assert [r.session for r in trace.requests] == ["z", "a"]
    assert shared_lengths(prompts_of(trace)) == [shared]


def with_sub_agents():
    def agent(seconds, status):
        turns = [turn(0, [7], model="small"), turn(3, [7, 8], think_time=1, model="small")]
        return {
            "type": "subagent",
            "duration_ms": seconds * 1000,
            "status": status,
            "requests": turns,
        }

    agents = agent(10, "completed"), agent(20, "completed"), agent(99, "async_launched")
    last = turn(27, [1, 2], think_time=25, model="large")
    return jsonl(session("a", turn(0, [1], api_time=2, model="large"), *agents, last))


def test_sub_agents_run_side_by_side_and_the_parent_waits(tmp_path):
    trace = load(tmp_path, with_sub_agents())
    found = links(trace)
    assert found["a-s1-t0"] == found["a-s2-t0"] == found["a-s3-t0"] == (("a-t0",), 0)
    assert found["a-s1-t1"] == (("a-s1-t0",), 1)
    assert found["a-t4"] == (("a-s1-t1", "a-s2-t1"), 5)  # Its pause, less their time.
    assert {r.session for r in trace.requests} == {"a"}


def test_turns_stay_in_order_when_another_models_are_dropped(tmp_path):
    trace = load(tmp_path, with_sub_agents(), only_model="large")
    assert links(trace) == {"a-t0": ((), 0), "a-t4": (("a-t0",), 5)}


def test_aiperf_turns_add_to_the_history():
    trace = load_trace(str(CASES / "aiperf_sessions.jsonl"))
    assert [(r.id, r.session, r.prompt_tokens, r.after, r.think_s) for r in trace.requests] == [
        ("0", "a", 2048, (), 0),
        ("2", "b", 2048, (), 0),
        ("1", "a", 2660, ("0",), 3),
        ("3", "b", 3172, ("2",), 5),
    ]
    assert shared_lengths(prompts_of(trace)) == [1024, 2048, 1024, 1024, 2048, 1024]


@pytest.mark.parametrize(
    "later",
    [
        {"timestamp": 9},
        {"delay": 9, "hash_ids": [0, 1]},
        {"delay": 9, "context_mode": "message_array_with_responses"},
    ],
)
def test_a_later_turn_may_give_its_whole_prompt(tmp_path, later):
    row = {"session_id": "a", "input_length": 512, "output_length": 1}
    rows = row | {"timestamp": 0, "hash_ids": [0]}, row | {"input_length": 600} | later
    assert shape(load(tmp_path, jsonl(*rows))) == [(0, 512, 1), (0.009, 600, 1)]


def test_the_recorded_coding_sessions():
    trace = load_trace(public_data("traces/claude_code"))
    assert (len(trace.requests), len({r.session for r in trace.requests})) == (2058, 60)
    assert sum(not r.after for r in trace.requests) == 60


@pytest.mark.parametrize(
    "source", ["agents", "poisson:rate=1,prompt=5,output=5,service_tier=flex,target_itl_ms=40"]
)
def test_an_export_keeps_sessions_classes_and_targets(tmp_path, source):
    trace = load_trace(source).select(limit=100)
    export_trace(trace, tmp_path / "out")
    copy = load_trace(str(tmp_path / "out"))
    assert [r._replace(prefix_node=0) for r in copy.requests] == [
        r._replace(prefix_node=0) for r in trace.requests
    ]


def test_an_export_of_a_slice_that_starts_inside_a_session(tmp_path):
    export_trace(load_trace("agents").select(skip=3, limit=2), tmp_path / "out")
    first, second = load_trace(str(tmp_path / "out")).requests
    assert (first.after, second.after) == ((), (first.id,))


def test_an_export_that_the_first_release_wrote(tmp_path):
    old = CASES / "export_format_1.jsonl"
    trace = load_trace(str(old))
    assert shape(trace) == shape(load_trace("trace-round1").select(limit=22))
    assert describe(trace)["conversations"]["count"] == 2
    export_trace(trace, tmp_path / "again")
    assert (tmp_path / "again").read_text() == old.read_text()
