"""A trial alternates the arms on the real scheduler, and its recording says what happened."""

import random
from unittest import mock

import pytest
from vllm._prefill.engine.live_file import LiveFile
from vllm._prefill.guard.faults import MARK

from patcher.lab.report.trial_text import trial_facts
from patcher.lab.results.trial import conclude
from patcher.lab.results.trial_evidence import gather
from patcher.lab.workload.recording_files import load_recording
from tests.policy.on_vllm.guard.injection import counting_lines, raising_at
from tests.policy.on_vllm.guard.test_fallback import as_in_production, fallbacks
from tests.policy.on_vllm.harness import DENSE, Server, adaptive, slots


def on_trial(folder, minutes=10, slowdown=30, knobs=None, **arguments):
    with mock.patch.object(LiveFile, "watch"):
        server = Server(
            record_trace=str(folder),
            prefill_trial_minutes=minutes,
            **(adaptive(None) if knobs is None else knobs),
            **arguments,
        )
    server.cost = server.cost.scaled(slowdown)
    server.arms = {}
    return server


def serve(server, seconds, every_s=1.0, output=3):
    """Notes whether stock was in force as each request arrived."""
    due_s, until_s = server.now, server.now + seconds
    while due_s < until_s:
        if due_s <= server.now or not server.scheduler.has_requests():
            server.now = max(server.now, due_s)
            name = str(len(server.requests))
            server.submit(name, 40 + 90 * (len(name) % 3), output, arrival_time=due_s)
            server.arms[server.now] = server.policy is None
            due_s += every_s
        else:
            server.step()
    while server.now < until_s and server.scheduler.has_requests():
        server.step()
    server.now = max(server.now, until_s)


def until_the_policys_turn(server):
    for _ in range(70):
        if not server.policy:
            serve(server, 1)


def stopped(server, folder):
    server.run()
    server.scheduler.shutdown()
    return load_recording(folder)


def facts_of(recording):
    evidence = gather(recording, None, 2048)
    return " ".join(trial_facts(evidence))


def change(server, path, text):
    path.write_text(text)
    for _ in range(2):
        server.guard.control.live.file.poll()
    server.step()


@pytest.mark.parametrize("knobs", [adaptive(None), slots(2)], ids=["adaptive", "slots"])
def test_the_arms_alternate_as_recorded_and_the_policy_stays(tmp_path, mode, knobs, log):
    server = on_trial(tmp_path, 4, knobs=knobs, **mode)
    server.now = 5000.0  # The clock starts with traffic.
    serve(server, 400)
    assert server.policy and not server.guard.trial
    report = server.guard.take_metrics()
    assert (report["trial_progress"], report["trial_block_seconds"]) == (1, 0)
    recording = stopped(server, tmp_path)
    assert set(server.generated.values()) == {3} and len(server.finished) == 400
    assert server.free_blocks() == DENSE.kv_blocks - 1
    blocks = [block for _, block in recording.blocks]
    assert [block.seconds for block in blocks] == [16] * 16
    orders = {(a.stock, b.stock) for a, b in zip(blocks[::2], blocks[1::2], strict=True)}
    assert orders == {(True, False), (False, True)}
    for now, was_stock in server.arms.items():
        assert was_stock == any(b.stock and b.at <= now < b.at + b.seconds for b in blocks)
    # Eight requests count in a block, and each has two gaps.
    assert all(abs(sum(count for _, count in block.gaps) - 16) <= 2 for block in blocks)
    assert "as its time was up" in facts_of(recording)
    assert log.text.count("trial: stock for 16 s") == 8


def test_an_idle_stretch_is_no_progress_and_the_model_outlives_a_switch(tmp_path):
    server = on_trial(tmp_path)
    serve(server, 100)
    server.run()
    model, before = server.guard.control.model, server.guard.take_metrics()["trial_progress"]
    server.now += 86_400
    serve(server, 64)
    assert 0 < before < server.guard.take_metrics()["trial_progress"] < before + 0.15
    until_the_policys_turn(server)
    assert server.policy.planner.model is model and model.largest_prefill


def test_engines_with_one_folder_take_the_slowest_ones_blocks(tmp_path):
    quick, slow = on_trial(tmp_path, 60), on_trial(tmp_path, 60)
    slow.now = 7.0
    for server in (quick, slow):
        server.guard.recorder.writer.close()  # Its thread would exchange wishes in real time.
    for _ in range(80):
        for server, output in ((quick, 2), (slow, 30)):
            serve(server, 8, 2.0, output)
            server.guard.recorder.writer.flush()
            server.guard.recorder.writer.peers.exchange()
    by_engine = {}
    for header, block in load_recording(tmp_path).blocks:
        if 256 <= block.at < 448:
            by_engine.setdefault(header.engine, []).append((block.at, block.seconds, block.stock))
    first, second = by_engine.values()
    assert first == second and first[0][1] == 64


def test_a_restart_keeps_the_pairs_before_it(tmp_path):
    counts = []
    for start_s in (0.0, 1000.0):
        server = on_trial(tmp_path)
        server.now = start_s
        serve(server, 150)
        recording = stopped(server, tmp_path)
        counts.append(conclude(gather(recording, None, 2048).cells).pairs)
    assert counts == [3, 6]
    assert "as the server stopped" in facts_of(recording)


def test_a_live_profile_starts_and_ends_trials(tmp_path):
    (path := tmp_path / "live.yaml").write_text("")
    server = on_trial(tmp_path, None, prefill_live_profile=str(path))
    for text, is_running in [
        ("trial_minutes: 10\n", True),
        ("trial_minutes: 10\n# a comment\n", True),
        ("trial_minutes: 0\n", False),
        ("trial_minutes: 20\n", True),
        ("trial_minutes: 20\ntarget_itl_ms: 900\n", False),
        ("trial_minutes: 20\ntarget_itl_ms: 800\n", False),
        ("trial_minutes: 30\ntarget_itl_ms: 800\n", True),
        ("trial_minutes: 30\nprefill_policy: slots\n", False),
    ]:
        change(server, path, text)
        serve(server, 5)
        assert bool(server.guard.trial) == is_running, text
    events = [event.trial for _, event in stopped(server, tmp_path).events]
    assert events[::2] == ["started"] * 3
    assert events[1::2] == ["the live profile stopped it", *["the settings changed"] * 2]


def test_a_fallback_ends_it_for_good(tmp_path):
    server = on_trial(tmp_path)
    reported = as_in_production(server)
    serve(server, 70)
    until_the_policys_turn(server)
    server.policy.planner.plan = None
    serve(server, 70)
    server.guard.take_metrics()
    assert not (server.policy or server.guard.trial) and fallbacks(reported) == {"policy": 1}
    assert "as the policy failed" in facts_of(stopped(server, tmp_path))


def test_a_failure_of_the_trial_itself_leaves_the_policy_serving(tmp_path, log):
    def play(watching):
        server = on_trial(tmp_path, 0.5)
        reported = as_in_production(server)
        with watching as seen:
            serve(server, 130, 4.0)
        server.run()
        server.guard.take_metrics()
        assert server.policy and not server.guard.trial and len(server.finished) == 33
        return seen, fallbacks(reported)

    runs, _ = play(counting_lines())
    lines = [each for each in runs if each[0].co_filename.endswith("/trial.py")]
    for code, line in random.Random(0).sample(lines, 12):
        log.clear()
        assert play(raising_at(code, line, runs[code, line] - 1))[1] == {"trial": 1}
        assert log.text.count(MARK) == 1
