"""Files that released commits really wrote keep their meaning. Never edit or regenerate them.

The recordings are of vLLM's scheduler on the smooth reference machine. From 6df6148, cost.yaml is
the recording's fit, and the results are of trace.jsonl.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from patcher.cli.main import main
from patcher.lab.engine.shape import ModelShape
from patcher.lab.results.recorded import recorded_run
from patcher.lab.results.saved import load_saved
from patcher.lab.sim.calibration.reach import extrapolation_notes
from patcher.lab.sim.calibration.recorded_server import RecordedServer
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.cost_file import load_cost_file
from patcher.lab.workload import load_trace
from patcher.lab.workload.recording_files import load_recording
from patcher.serve.gaudi.bucket_file import stated_limits
from patcher.serve.gaudi.shapes import Limits
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.saving import save_knobs
from patcher.serve.launch.plan import plan_launch
from tests.workload.samples import prompts_of, shared_lengths

OLD = Path(__file__).with_name("written_by_6df6148")
FORMAT_2 = Path(__file__).with_name("written_by_7d7e368")
KNOBS = {
    "max_num_seqs": 8,
    "prefill_policy": "adaptive",
    "target_itl_ms": 47.5,
    "kv_offload_gib": 0.5,
    "max_cold_wait_s": 20,
    "target_ttft_ms": 900,
    "shed_late": 1,
    "min_target_ttft_ms": 200,
    "min_target_itl_ms": 15,
}


def lengths(requests):
    return [(each.prompt_tokens, each.output_tokens) for each in requests]


def asked(request):
    return request.service_tier, request.target_ttft_ms, request.target_itl_ms


def test_a_recordings_requests():
    recording, trace = load_recording(OLD / "recording"), load_trace(str(OLD / "recording"))
    first, second, *_, aborted = trace.requests
    assert lengths(trace.requests[:5]) == [(6000, 40), (2500, 5), (300, 10), (1200, 11), (3000, 12)]
    assert (second.arrival_s, asked(second)) == (pytest.approx(0.018464), ("flex", 900, 80))
    assert (asked(first), aborted.prompt_tokens, aborted.priority) == ((None,) * 3, 100, 3)
    assert shared_lengths(prompts_of(trace)[:2]) == [2000]
    run = recorded_run(recording, trace)
    assert (run.policy, run.summary["errors"]) == ("adaptive", {"aborted": 1})
    assert [result.cached_tokens for result in run.results] == [0, 2000, 0, 0, 0, 0]
    assert (run.results[0].ttft_ms, run.results[0].tpot_ms) == pytest.approx((172.488, 7.483), 1e-4)


@pytest.mark.parametrize("source", ["recording", "cost.yaml"])
def test_the_recorded_machine(source):
    if source == "recording":
        recording = load_recording(OLD / source)
        file = RecordedServer(recording, recording.latest).cost_file()
    else:
        file = load_cost_file(OLD / source)
    machine = file.machine
    assert machine.shape == ModelShape(131_072, 200_016, 16, hybrid=False)
    assert (machine.default_budget, machine.default_sequences) == (2048, 128)
    assert (machine.kv_bytes_per_token, machine.host_link_gb_per_s) == (8, 25)
    steps = ([1], [6000]), ([1, 1826], [1200, 396])
    assert [machine.cost.step_seconds(*step) for step in steps] == pytest.approx(
        [REFERENCE.cost.step_seconds(*step) for step in steps], rel=0.02
    )
    assert "up to 6,000 tokens" in extrapolation_notes(file, load_trace("mixed"))[0]


def test_a_recordings_setting():
    recording = load_recording(OLD / "recording")
    server = RecordedServer(recording, recording.latest)
    assert server.settings.values() == {
        "max_num_batched_tokens": 4096,
        "max_num_seqs": 48,
        "prefill_policy": "adaptive",
        "target_itl_ms": 50,
    }
    assert server.engine_options == {"async_scheduling": False, "scheduling_policy": "fcfs"}
    assert (server.header.vllm_version, server.replicas) == ("0.35.0", 1)


def test_an_exported_trace():
    trace = load_trace(str(OLD / "trace.jsonl"))
    first, flex, targeted, turn = trace.requests
    assert lengths(trace.requests) == [(1100, 4), (9000, 3), (200, 6), (1164, 5)]
    assert (flex.arrival_s, flex.priority, asked(flex)) == (0.25, 2, ("flex", None, None))
    assert (targeted.arrival_s, asked(targeted)) == (0.26, (None, 900, 80))
    assert (first.session, turn.session) == ("chat", "chat")
    assert (turn.after, turn.think_s) == ((first.id,), 1.5)
    prompts = prompts_of(trace)
    assert [shared_lengths([prompts[0], other]) for other in prompts[1:]] == [[512], [0], [1100]]


@pytest.mark.parametrize(
    ("file", "name", "times", "ttfts_ms"),
    [
        ("simulate.json", "stock", "modelled", [29.195, 254.192, 251.836, 7.289]),
        ("simulate.json", "adaptive", "modelled", [29.195, 266.015, 91.614, 7.289]),
        ("replay.json", None, "measured", [3.175, 3.471, 2.424, 1.885]),
    ],
)
def test_results_with_their_requests(file, name, times, ttfts_ms):
    run = load_saved(OLD / file, name)
    assert (run.summary["times"], run.summary["all"]["ttft_ms"]["max"]) == (times, max(ttfts_ms))
    assert [result.ttft_ms for result in run.results] == pytest.approx(ttfts_ms)
    trace = load_trace(str(OLD / "trace.jsonl"))
    assert lengths(run.results) == lengths(trace.requests)
    assert list(map(asked, run.results)) == list(map(asked, trace.requests))


@pytest.mark.parametrize(
    ("file", "name", "policy", "knob", "mean_ms"),
    [
        ("simulate.json", "adaptive", "adaptive", ("target_itl_ms", 50), 98.529),
        ("tune.json", "tuned", "stock", ("long_prefill_token_threshold", 256), 107.018),
    ],
)
def test_results_compare_with_stock(capsys, file, name, policy, knob, mean_ms):
    stock = "stock defaults" if file == "tune.json" else "stock"
    assert main(["compare", f"{OLD / file}#{stock}", f"{OLD / file}#{name}", "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["all"]["ttft_ms"]["mean"] for run in runs] == [135.628, mean_ms]
    assert runs[1]["policy"] == policy and knob in runs[1]["knobs"].items()


def test_saved_knobs_start_the_same_server():
    fleet = plan_launch([], EnvFile(OLD / "fleet.env").variables())
    profile = plan_launch([], {"PROFILE": str(OLD / "knobs.yaml")})
    assert profile.settings.values() == KNOBS
    server = {"model": "a/b", "tensor_parallel_size": 2, "max_model_len": 4096}
    assert fleet.settings.values() == KNOBS | server
    arguments = yaml.safe_load((OLD / "kubernetes.yaml").read_text())["args"]
    assert sorted(fleet.command[2:]) == sorted(arguments)


def test_kubernetes_values_are_still_ours_to_replace(tmp_path):
    path = Path(shutil.copy(OLD / "kubernetes.yaml", tmp_path))
    save_knobs(path, {"max_num_seqs": 2}, overwrite=True, kubernetes="args")
    assert yaml.safe_load(path.read_text()) == {"args": ["--max-num-seqs", "2"]}


def test_a_bucket_file_tells_what_it_was_made_for():
    lines = (OLD / "buckets.txt").read_text().splitlines()
    assert stated_limits(lines) == Limits(4096, sequences=8, budget=2048, block_size=128)


def test_a_recording_with_tenants_and_no_graphs():
    recording = load_recording(FORMAT_2 / "recording")
    trace = load_trace(str(FORMAT_2 / "recording"))
    assert lengths(trace.requests) == [(6000, 40), (2500, 5), (300, 10), (1200, 11)]
    assert len({request.tenant for request in trace.requests}) == 2
    assert recorded_run(recording, trace).results[0].ttft_ms == pytest.approx(169.499)
    server = RecordedServer(recording, recording.latest)
    assert server.settings.values()["tenant_weights"] == "chat=3"
    cost = server.cost_file().machine.cost
    assert cost.launch_ms == 0
    assert cost.step_seconds([4096], [0]) == pytest.approx(0.111069, rel=0.02)


def test_a_cost_model_with_a_curve_and_no_launch_time():
    machine = load_cost_file(FORMAT_2 / "cost.yaml").machine
    assert (machine.cost.curve.tokens, machine.cost.curve.ms) == (
        (1, 16, 512, 8192),
        (3, 12, 25, 100),
    )
    assert (machine.cost.launch_ms, machine.shape.kv_tokens) == (0, 130_000)


def test_an_exported_trace_with_tenants():
    trace = load_trace(str(FORMAT_2 / "trace.jsonl"))
    assert [request.output_tokens for request in trace.requests] == [20, 20]
    assert trace.requests[0].tenant == trace.requests[1].tenant is not None
