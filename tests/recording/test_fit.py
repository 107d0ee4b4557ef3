import json
from dataclasses import replace

import pytest

from patcher.cli.main import main
from patcher.errors import UserError
from patcher.lab.sim.calibration.fit_steps import fit_steps
from patcher.lab.sim.calibration.reach import extrapolation_notes
from patcher.lab.sim.calibration.recorded_server import RecordedServer
from patcher.lab.sim.calibration.recordings import read_recordings
from patcher.lab.sim.cost import REFERENCE, CostModel
from patcher.lab.sim.cost_file import CostFile, load_cost_file
from patcher.lab.workload import load_trace
from patcher.lab.workload.recording_files import load_recording
from tests.recording.samples import row, step_runs, write

TRUTH = CostModel(4, 11, 60, 2, 90, 300, front_end_per_token_us=5, request_latency_ms=3)
STEPS = [([1], [500]), ([1] * 8, [6000] * 8), ([1, 128], [3000, 0]), ([4096], [20_000])]


@pytest.mark.parametrize("launch_s", [0, 0.03])
def test_the_cost_model_is_recovered_even_if_steps_are_collected_late(tmp_path, launch_s):
    # Two requests in three also wait for a step to end.
    rows = [row(n, 500 * n, queued=3000 + 2500 * n + n % 3 * 40_000) for n in range(1, 60)]
    write(tmp_path, [*rows, *step_runs(TRUTH, launch_s=launch_s)])
    cost, errors = fit_steps(load_recording(tmp_path))
    for step in STEPS:
        assert cost.step_seconds(*step) == pytest.approx(TRUTH.step_seconds(*step), rel=0.02)
    assert cost.front_end_per_token_us == pytest.approx(5, rel=0.02)
    assert cost.request_latency_ms == pytest.approx(3, abs=0.1)
    assert max(errors.values()) < 0.01


def test_a_recording_without_prefills_is_no_calibration(tmp_path):
    write(tmp_path, [row(0), {"steps": [[9000, 1, 10, 10, []]] * 30}])
    with pytest.raises(UserError, match="too few timed prefills"):
        fit_steps(load_recording(tmp_path))


def test_ranks_are_replicas_and_restarts_are_not(tmp_path):
    for engine, arrivals in {"a": (0, 9), "b": (1, 8), "c": (20, 30), "d": (21, 31)}.items():
        write(tmp_path, map(row, arrivals), engine=engine)
    recording = load_recording(tmp_path)
    assert RecordedServer(recording, recording.latest).replicas == 2


def test_calibrate_saves_a_recordings_cost_model_with_its_reach(tmp_path, capsys):
    write(tmp_path, [row(0), *step_runs(TRUTH, 4000, runs=2)], kv_bytes_per_token=999)
    saved = str(tmp_path / "cost.yaml")
    assert main(["calibrate", "--recorded", str(tmp_path), "-o", saved, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["host_tier"]["kv_bytes_per_token"] == 999
    assert "40 of these 400 are longer" in extrapolation_notes(saved, load_trace("mixed"))[0]


def test_an_unknown_kv_size_is_named_and_must_be_filled_in(tmp_path, capsys):
    write(tmp_path, [row(0), *step_runs(TRUTH, 4000, runs=2)], kv_bytes_per_token=0)
    saved = tmp_path / "cost.yaml"
    assert main(["calibrate", "--recorded", str(tmp_path), "-o", str(saved)]) == 0
    assert "does not know kv_bytes_per_token" in capsys.readouterr().err
    for command in ("simulate", "tune", "plan"):
        assert main([command, "mixed", "--ttft-ms", "900", "--cost-model", str(saved)]) == 2
        assert "kv_bytes_per_token" in capsys.readouterr().err
    saved.write_text(saved.read_text().replace("kv_bytes_per_token: 0", "kv_bytes_per_token: 64"))
    assert load_cost_file(saved).machine.kv_bytes_per_token == 64


def test_a_model_probed_by_an_earlier_release_tells_its_reach_too():
    file = CostFile(REFERENCE, {"measurements": "9, of prompts up to 256 tokens"})
    trace = load_trace("mixed")
    assert "up to 256 tokens" in extrapolation_notes(file, trace)[0]
    short = replace(trace, requests=[r for r in trace.requests if r.prompt_tokens < 300])
    assert extrapolation_notes(file, short) == extrapolation_notes("reference", trace) == []


def test_a_detailed_result_of_vllm_bench_is_a_recorded_run(tmp_path):
    result = {
        "input_lens": [900, 12000, 300, 50],
        "output_lens": [3, 2, 2, 0],
        "ttfts": [0.05, 0.4, 0.3, 0],
        "itls": [[0.01, 0.03], [0.01], [0.03], []],
        "start_times": [100.0, 100.5, 100.6, 101],
        "errors": ["", "", "", "Bad Request"],
    }
    (tmp_path / "bench.json").write_text(json.dumps(result))
    (run,) = read_recordings(tmp_path / "bench.json", 2048)
    assert [r.prompt_tokens for r in run.trace.requests] == [900, 12000, 300]
    assert run.trace.requests[-1].arrival_s == pytest.approx(0.6)
    assert [figure.seconds for figure in run.figures] == pytest.approx([0.25, 0.02])
    assert run.at_client
