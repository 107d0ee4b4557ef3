"""Speculative decoding: an ITL target is for a step, however many tokens that yields."""

from dataclasses import replace
from statistics import fmean, median

import pytest

from patcher.lab.engine.core import graph_arguments
from patcher.lab.engine.shape import DRAFT_METHODS
from patcher.lab.results.recorded import recorded_results
from patcher.lab.results.targets import ItlTargets, Targets
from patcher.lab.sim.calibration.recorded_server import RecordedServer
from patcher.lab.sim.cost import SMOOTH
from patcher.lab.sim.job import Job
from patcher.lab.sim.machines import reshaped
from patcher.lab.sim.run import Simulation
from patcher.lab.workload import load_trace
from patcher.lab.workload.recording import recorded_drafts
from patcher.lab.workload.recording_files import load_recording
from tests.policy.on_vllm.harness import Server, adaptive

from .test_adaptive import ROOMY, prefill

DRAFTING = replace(ROOMY, draft_tokens=3, draft_acceptance=1.0)


@pytest.mark.parametrize(("target_ms", "is_met"), [(4, False), (10, True)])
def test_the_metrics_and_the_trial_judge_the_pause_between_outputs(
    tmp_path, mode, target_ms, is_met
):
    """A step takes about 7 ms, and yields four tokens."""
    server = Server(DRAFTING, record_trace=str(tmp_path), **adaptive(target_ms), **mode)
    server.submit("a", 100, output=81)
    server.run()
    outcome = "met" if is_met else "missed"
    assert server.guard.take_metrics()[f"targets/default/itl/{outcome}"] == 1
    server.guard.close()
    [result] = recorded_results(load_recording(tmp_path), load_trace(str(tmp_path)))
    assert ItlTargets(None, target_ms).is_met(result) == is_met
    assert Targets(None, 4).is_met(result)


def test_steps_keep_the_target_with_the_drafts_counted_in(mode):
    server = Server(DRAFTING, 8192, 64, **adaptive(30), **mode)
    for number in range(60):
        server.submit(str(number), 50, output=10_000)
    prefill(server, "warm-up", 20_000)
    assert 0.027 < median(seconds for _, seconds in prefill(server, "long", 20_000)) <= 0.03


def test_drafts_count_towards_the_largest_graph(mode):
    server = Server(DRAFTING, 8192, 64, **adaptive(None), **graph_arguments(), **mode)
    server.cost = replace(server.cost.scaled(0.2), launch_ms=100)
    for number in range(40):
        server.submit(str(number), 50, output=10_000)
    for number in range(4):
        sizes = [tokens for tokens, _ in prefill(server, f"long {number}", 8000)]
    assert 128 < median(sizes) <= server.clock.graphs.largest - 40 * 4


@pytest.mark.parametrize("method", DRAFT_METHODS)
def test_a_recording_gives_the_drafts_and_predicts_the_tpot(tmp_path, method, release):
    if method == "multi-module-mtp" and release < (0, 35):
        pytest.skip("this release's scheduler may take several modules for one")
    drafts = {
        "draft_method": method,
        "draft_tokens": 3,
        "draft_acceptance": 0.6,
        "draft_share": 0.7,
    }
    trace = load_trace("poisson:rate=4,prompt=100-2000,output=100,requests=30")
    arguments = {"async_scheduling": False}
    job = Job(trace, reshaped(SMOOTH, **drafts), arguments | {"record_trace": str(tmp_path)})
    simulation = Simulation(job)
    true_ms = fmean(result.tpot_ms for result in simulation.run().results)
    simulation.engines[0].guard.close()
    assert recorded_drafts(tmp_path) == pytest.approx(drafts, abs=0.05)
    recording = load_recording(tmp_path)
    fitted = RecordedServer(recording, recording.latest).cost_file().machine
    again = Simulation(Job(trace, reshaped(fitted, **recorded_drafts(tmp_path)), arguments)).run()
    assert fmean(result.tpot_ms for result in again.results) == pytest.approx(true_ms, rel=0.1)
