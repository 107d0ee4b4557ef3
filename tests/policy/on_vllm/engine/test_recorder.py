import base64
import time

import pytest
from vllm.sampling_params import SamplingParams

from patcher.lab.engine.executor import NoModelExecutor
from patcher.lab.results.recorded import recorded_run
from patcher.lab.workload.recording import as_trace
from patcher.lab.workload.recording_files import load_recording
from tests.policy.on_vllm.harness import Server, adaptive, slots


def recording_server(folder, **arguments):
    return Server(record_trace=str(folder), **arguments)


def recorded(server, folder):
    server.scheduler.shutdown()
    return load_recording(folder)


@pytest.mark.parametrize(
    ("knobs", "named"),
    [
        ({}, {}),
        (slots(2, 1, 900), slots(2, 1, 900) | {"prefill_policy": "slots"}),
        (adaptive(), adaptive()),
    ],
    ids=["stock", "slots", "adaptive"],
)
def test_requests_and_steps_are_recorded_as_they_ran(tmp_path, mode, knobs, named):
    server = recording_server(tmp_path, **mode, **knobs)
    extra = {"service_tier": "flex", "target_ttft_ms": 900, "target_itl_ms": "a secret"}
    flex = SamplingParams(max_tokens=5, ignore_eos=True, extra_args=extra)
    server.submit("first secret", 6000, 20, prefix=[1] * 2000, arrival_time=time.time())
    server.run()
    first_ended = server.now
    server.submit("b", 2500, prefix=[1] * 2000, sampling_params=flex, arrival_time=time.time())
    server.run()
    server.submit("gone", 100, 7, priority=3, arrival_time=time.time())
    server.abort("gone")
    recording = recorded(server, tmp_path)

    header = recording.latest
    assert header.knobs == {"max_num_batched_tokens": 4096, "max_num_seqs": 48} | named
    assert (header.block_size, header.async_scheduling) == (16, mode["async_scheduling"])
    assert header.kv_tokens == pytest.approx(200_000, rel=0.001)
    assert header.stock_defaults
    assert header.kv_bytes_per_token == NoModelExecutor.kv_bytes_per_token
    rows = {row.prompt_tokens: row for _, row in recording.requests}
    first, second, gone = rows[6000], rows[2500], rows[100]
    assert (first.output_tokens, first.outcome, first.cached_tokens) == (20, "length_capped", 0)
    assert first.finished / 1e6 == pytest.approx(first_ended, abs=first.queued / 1e6 + 1e-5)
    assert (first.finished - first.first_token) / 1e6 == pytest.approx(
        19 * server.cost.step_seconds([1], [6010]), rel=0.001
    )
    assert (second.cached_tokens, second.service_tier) == (2000, "flex")
    assert (second.target_ttft_ms, second.target_itl_ms) == (900, None)
    assert (gone.outcome, gone.priority, gone.first_token) == ("aborted", 3, None)
    steps = [step for _, run in recording.step_runs for step in run]
    ran = [seconds for seconds in server.durations if seconds]
    assert [step.microseconds / 1e6 for step in steps] == pytest.approx(ran, abs=2e-6)
    assert sum(new for step in steps for new, _ in step.chunks) in range(6498, 6501)
    assert recorded_run(recording, as_trace(recording)).summary["errors"] == {"aborted": 1}
    assert all("secret" not in file.read_text() for file in tmp_path.iterdir())


def test_prefix_ids_cannot_be_computed_without_the_secret(tmp_path, monkeypatch):
    ids = []
    for number, secret in enumerate(["a" * 32, "a" * 32, "b" * 32]):
        monkeypatch.setenv("RECORD_TRACE_SECRET", secret)
        monkeypatch.setenv("PYTHONHASHSEED", "0")
        server = recording_server(tmp_path / str(number))
        block_hash = server.submit("a", 16).block_hashes[0]
        server.run()
        ids.append(recorded(server, tmp_path / str(number)).requests[0][1].prefix_ids)
        assert ids[-1] not in block_hash
    assert ids[0] == ids[1] != ids[2]
    text = b"".join(file.read_bytes() for file in tmp_path.glob("*/*"))
    assert b"a" * 16 not in text and base64.b64encode(b"a" * 15) not in text


def test_a_folder_that_cannot_be_written_costs_only_records(tmp_path, log):
    (tmp_path / "file").touch()
    server = recording_server(tmp_path / "file/trace", stats=True)
    writer = server.guard.recorder.writer
    writer.close()  # Its thread could lose a record that an earlier step then reports.
    server.submit("a", 100, 3)
    server.submit("b", 100, 3)
    server.run()
    writer.flush()
    assert server.finished == ["a", "b"]
    assert server.scheduler.make_stats().prefill_policy["lost_trace_records"] == 3
    assert log.text.count("cannot record in") == 1


def test_a_refusal_is_recorded(tmp_path):
    server = recording_server(tmp_path, **adaptive(), target_ttft_ms=100, shed_late=True)
    for number in range(30):  # Nothing is refused until steps have been timed.
        server.submit(f"warm {number}", 300 + 50 * number, 3)
        server.run()
    server.submit("long", 100_000)
    server.submit("hopeless", 90_000)
    recording = recorded(server, tmp_path)
    assert (recording.requests[-1][1].outcome, recording.latest.knobs["shed_late"]) == (
        "refused",
        1,
    )
