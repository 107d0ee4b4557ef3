"""A slow request leaves a line that says where its time went, and a record that says the same."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import prometheus_client as client
import pytest
from vllm._prefill.api.metrics import PolicyMetrics

from patcher.lab.workload.recording import as_trace
from patcher.lab.workload.recording_files import load_recording
from tests.policy.on_vllm.harness import DENSE, Server, adaptive

TIGHT = replace(DENSE, kv_tokens=8192, max_model_len=8000)
HURRIED = {"extra_args": {"target_ttft_ms": 10}, "arrival_time": 0.0}


def slow_lines(log):
    return [line for line in log.messages if "slow request" in line]


def recorded(server, folder):
    server.run(limit=5000)
    server.step()
    server.scheduler.shutdown()
    return load_recording(folder)


@pytest.mark.parametrize("knobs", [{}, adaptive(None)], ids=["stock", "adaptive"])
@pytest.mark.parametrize(
    ("cause", "words", "machine", "before", "length"),
    [
        ("own", "its own prefill", {}, [], 20_000),
        ("others", "other prompts", {}, [(3000, 1)] * 8, 3001),
        ("sequence", "waiting for a free sequence", {"seqs": 1}, [(100, 100)], 101),
        ("kv_room", "waiting for KV room", {"shape": TIGHT}, [(5000, 200)], 5001),
    ],
)
def test_the_largest_part_is_the_true_cause(
    tmp_path, log, mode, knobs, cause, words, machine, before, length
):
    server = Server(record_trace=str(tmp_path), **machine, **knobs, **mode)
    for number, (prompt, output) in enumerate(before):
        server.submit(str(number), prompt, output, arrival_time=0.0)
    if cause != "others":
        server.step()
    server.submit("late\none", length, **HURRIED | {"arrival_time": server.now})
    [row] = [row for _, row in recorded(server, tmp_path).requests if row.prompt_tokens == length]
    assert row.spent[cause] > 0.7 * row.first_token
    assert sum(row.spent.values()) == pytest.approx(row.first_token, rel=0.03)
    [line] = slow_lines(log)
    assert r"'late\none'" in line and f"a target of 0.01 s: {words} " in line
    assert f"after {row.first_token / 1e6:.2f} s" in line
    assert server.guard.take_metrics()["targets/default/ttft/missed"] == 1
    assert all("late" not in file.read_text() for file in tmp_path.iterdir())


def test_the_wait_for_the_step_in_hand_counts(log):
    server = Server(budget=32_768, **adaptive(None))
    server.submit("long", 30_000, 2, arrival_time=0.0)
    server.step()
    server.submit("short", 10, **HURRIED)
    server.run()
    assert re.search(r"'short'.*: other prompts 1\.\d\d s, its own prefill 0\.01", *slow_lines(log))


def test_without_a_target_the_deadline_decides_and_lines_are_rationed(log):
    server = Server(seqs=1, **adaptive(None))
    for number in range(5):
        server.submit(str(number), 100, 500, arrival_time=0.0)
    server.run(limit=5000)
    first, second = slow_lines(log)
    assert "'1'" in first and "against a deadline of 1." in first
    assert "'4'" in second and second.endswith("Slow requests not logged since the last one: 2.")


def test_a_slow_answer_is_logged_too(log):
    server = Server(**adaptive(None), min_target_itl_ms=1)
    server.submit("a", 100, 5, extra_args={"target_itl_ms": 1})
    server.run()
    server.step()
    assert "7 ms between tokens, against a target of 1 ms: other prompts 0" in slow_lines(log)[0]


def test_a_server_with_nothing_of_ours_notes_nothing(log):
    server = Server(stats=True)
    server.submit("a", 20_000, **HURRIED)
    server.run()
    assert not (slow_lines(log) or server.guard.take_metrics() or server.guard.timelines)


@pytest.mark.parametrize("has_header", [True, False])
def test_only_a_tenant_in_the_weights_is_named(tmp_path, log, has_header):
    knobs = {"tenant_header": "x-team", "tenant_weights": "steps=2"} if has_header else {}
    server = Server(record_trace=str(tmp_path), **adaptive(None), **knobs)
    for number, tenant in enumerate(["sk-one", "steps", "sk-two", "sk-one"]):
        asked = {"tenant": tenant, "target_ttft_ms": 1}
        server.submit(str(number), 100, extra_args=asked, arrival_time=server.now)
        server.run()
    tenants = [request.tenant for request in as_trace(recorded(server, tmp_path)).requests]
    assert "sk-" not in log.text + "".join(file.read_text() for file in tmp_path.iterdir())
    if has_header:
        assert tenants[1] == "steps" and tenants[0] == tenants[3] != tenants[2]
        assert f"tenant {tenants[0]})" in slow_lines(log)[0]
    else:
        assert tenants == [None] * 4


def test_a_tenants_name_is_one_label_whatever_it_holds():
    registry = client.CollectorRegistry()
    kinds = {"_gauge_cls": client.Gauge, "_counter_cls": client.Counter}
    kinds["_histogram_cls"] = client.Histogram
    stat_logger = SimpleNamespace(
        vllm_config=Server().scheduler.vllm_config,
        **{name: partial(kind, registry=registry) for name, kind in kinds.items()},
    )
    gains = {'tenant_work_seconds/a/"b"/': 2.0, "tenant_work_seconds/*": 1.0, "kv_room": 1.0}
    PolicyMetrics(stat_logger).record(gains, 0)
    samples = [s for family in registry.collect() for s in family.samples]
    work = {s.labels["tenant"]: s.value for s in samples if s.name.endswith("work_seconds_total")}
    assert work == {'a/"b"/': 2, "*": 1}
