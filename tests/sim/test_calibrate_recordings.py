import contextlib
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from patcher.cli import calibrate
from patcher.cli.main import main
from patcher.errors import UserError
from patcher.lab.engine.shape import ModelShape
from patcher.lab.sim.calibration.fit_recordings import Replayer
from patcher.lab.sim.calibration.recordings import read_recordings
from patcher.lab.sim.calibration.search import most_calls, search
from patcher.lab.sim.cost import REFERENCE, CostModel, Machine
from patcher.lab.sim.cost_file import load_cost_file
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import load_trace

MEASURED = Path(__file__).parents[3] / "shared/data/measured"
RUN = {
    "max_num_batched_tokens": 512,
    "configured_prompt_tokens": 2000,
    "configured_output_tokens": 6,
    "arrivals_s": [0, 0.1, 0.15, 1],
    "avg_ttft": 1,
    "avg_tpot": 1,
    "seed": 0,
}
REQUEST = {
    "input_toks": 100,
    "output_toks": 11,
    "queued_ts": 50,
    "first_token_ts": 52,
    "last_token_ts": 53,
}
TRUTH = Machine("truth", CostModel(3, 9, 40, 2, 90, 0, 6), ModelShape(8192, 32_000))


@pytest.fixture
def write(tmp_path):
    def write(*rows):
        (tmp_path / "runs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "runs.jsonl"

    return write


@pytest.fixture(scope="module")
def simulator():
    try:
        simulator = Simulator(workers=1)
    except UserError as error:
        pytest.skip(str(error))
    with simulator:
        yield simulator


def test_the_search_finds_a_minimum_through_jumps_within_its_calls():
    target, calls = np.array([1.5, -0.7, 0.3]), []

    def residuals(point):
        calls.append(point)
        off = point - target
        return np.round([off[0] + off[1], np.tanh(off[1]), off[2] - off[0], off[0]], 2)

    assert search(residuals, np.full(3, 0.01), rounds=3) == pytest.approx(target, abs=0.02)
    assert len(calls) <= most_calls(3, rounds=3)


def test_a_fit_predicts_runs_that_it_did_not_see(simulator, write, tmp_path, monkeypatch):
    def measured(rows):
        runs = Replayer(simulator, read_recordings(write(*rows))).runs(TRUTH)
        for row, run in zip(rows, runs, strict=True):
            ttft = fmean(result.ttft_ms for result in run.results)
            tpot = fmean(result.tpot_ms for result in run.results)
            yield row | {"avg_ttft": ttft / 1e3, "avg_tpot": tpot / 1e3}

    changes = [{}, {"max_num_batched_tokens": 4096}, {"configured_prompt_tokens": 300}]
    seen = list(measured([RUN | change for change in changes]))
    unseen = list(measured([RUN | {"max_num_batched_tokens": 1024, "arrivals_s": [0, 0, 0.5]}]))
    monkeypatch.setattr(calibrate, "Simulator", lambda version: contextlib.nullcontext(simulator))
    flags = "--seed 0 --rounds 2 --cost-model reference --kv-tokens 32000 --max-model-len 8192"
    nonsense, path = RUN | {"seed": 1, "configured_prompt_tokens": 99_999}, tmp_path / "cost.yaml"
    runs = write(*seen, nonsense)
    assert main(["calibrate", "--recorded", str(runs), "-o", str(path), *flags.split()]) == 0
    file = load_cost_file(path)
    assert max(file.fit_error.values()) < 0.05
    replayer = Replayer(simulator, read_recordings(write(*unseen)))
    assert replayer.ratios(file.machine) == pytest.approx([1, 1], abs=0.15)
    assert max(replayer.ratios(replace(TRUTH, cost=REFERENCE.cost))) < 0.8


def test_only_times_taken_at_a_client_include_the_front_end(simulator, write):
    lone = read_recordings(write(RUN | {"configured_prompt_tokens": 100, "arrivals_s": [0]}))
    in_engine = read_recordings(write(REQUEST), budget=512)
    outside, inside = Replayer(simulator, lone + in_engine).runs(TRUTH)
    assert outside.results[0].ttft_ms - inside.results[0].ttft_ms == pytest.approx(0.6)


def test_a_run_that_the_machine_cannot_hold_is_an_error(simulator, write):
    recordings = read_recordings(write(RUN | {"configured_prompt_tokens": 9000}))
    with pytest.raises(UserError, match="longer than the model's 8,192 tokens"):
        Replayer(simulator, recordings).runs(TRUTH)


def test_requests_are_sorted_and_compared_in_groups(write):
    earlier = REQUEST | {"queued_ts": 48, "output_toks": 1}
    [recording] = read_recordings(write(*[REQUEST] * 10, earlier), budget=512)
    assert [request.arrival_s for request in recording.trace.requests] == [0] + [2] * 10
    assert [figure.seconds for figure in recording.figures] == pytest.approx([2.2, 0.1, 2, 0.1])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "is empty"),
        ([RUN, REQUEST], {}, "line 2: expected arrivals_s on every line"),
        ([RUN | {"avg_ttft": 0}], {}, "line 1: avg_ttft"),
        ([RUN | {"avg_tpot": float("nan")}], {}, "line 1: avg_tpot"),
        ([RUN | {"arrivals_s": []}], {}, "line 1: arrivals_s"),
        ([RUN], {"budget": 512}, "leave out"),
        ([REQUEST], {}, "pass --max-num-batched-tokens"),
        ([REQUEST | {"queued_ts": 99}], {"budget": 512}, "in this order"),
        ([REQUEST], {"budget": 512, "trace": load_trace("mixed")}, "prompt lengths differ"),
    ],
)
def test_bad_recordings(write, rows, options, message):
    with pytest.raises(UserError, match=message):
        read_recordings(write(*rows), **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --url, --recorded, or --model-config"),
        ("--recorded runs.jsonl", "start the fit from"),
        ("--seed 0", "--seed needs --recorded"),
        ("--seconds 9", "--seconds needs --url"),
    ],
)
def test_bad_combinations(capsys, flags, message):
    assert main(["calibrate", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not MEASURED.is_dir(), reason="the public measurements are not in ../shared")
def test_the_public_recordings_load():
    runs = read_recordings(MEASURED / "ppas_H100_qwen2.5-3b_runs.jsonl")
    assert (len(runs), {run.budget for run in runs}) == (20, {2048, 16384})
    sent = load_trace(str(MEASURED / "llmservingsim_workload_block16.jsonl"))
    path = MEASURED / "llmservingsim_RTX4090_llama8b_requests.jsonl"
    [run] = read_recordings(path, 2048, 256, sent)
    assert (len(run.trace.requests), run.trace.prefixes) == (300, sent.prefixes)
