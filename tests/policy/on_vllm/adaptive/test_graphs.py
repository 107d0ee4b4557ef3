"""`adaptive` on a GPU, whose steps are padded to CUDA graphs and launched slowly beyond them."""

from dataclasses import replace
from statistics import median

import pytest

from benchmarks.quality import graphs
from benchmarks.quality.regret.bound import beside_stock, times_of
from benchmarks.quality.regret.draws import UNEVEN
from patcher.lab.engine.core import graph_arguments
from patcher.lab.sim.calibration.recorded_server import RecordedServer
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.effects import Effects
from patcher.lab.sim.job import Job
from patcher.lab.sim.run import Simulation
from patcher.lab.workload import load_trace
from patcher.lab.workload.recording_files import load_recording
from patcher.policy.vllm_view.graphs import Graphs
from patcher.serve.launch.capture import largest_graph
from tests.policy.on_vllm.harness import Server, adaptive

from . import cases
from .test_adaptive import ROOMY, prefill
from .test_cases import (
    assert_inside_the_bound,
    named,
    play_both,  # noqa: F401 - a fixture
)


def on_a_gpu(launch_ms, cost=graphs.SMALL.cost, seqs=256, target_ms=None, **more):
    """Somebody is always decoding on it."""
    effects = more.pop("effects", UNEVEN)
    server = Server(ROOMY, 8192, seqs, **adaptive(target_ms) | graph_arguments() | more)
    server.cost, server.clock.effects = replace(cost, launch_ms=launch_ms), effects
    server.submit("chat", 100, output=100_000)
    server.step()
    return server


def chunks_of(server, length, prompts=1):
    names = (f"prompt {len(server.requests)}" for _ in range(prompts))
    return [tokens for name in names for tokens, _ in prefill(server, name, length)]


@pytest.mark.parametrize(
    ("seqs", "budget", "largest"), [(2, 8192, 4), (50, 8192, 96), (256, 8192, 512), (256, 300, 300)]
)
def test_the_graphs_are_those_that_vllm_derives(seqs, budget, largest):
    server = Server(budget=budget, seqs=seqs, **graph_arguments())
    assert server.clock.graphs.largest == largest_graph(seqs, budget) == largest


@pytest.mark.parametrize(
    "arguments",
    [{}, graph_arguments() | {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}],
    ids=["eager", "decodes only"],
)
def test_without_graphs_for_prefills_there_is_no_jump(arguments):
    assert Graphs.of(Server(**arguments).scheduler.vllm_config).sizes == ()


@pytest.mark.parametrize("has_workers", [False, True])
@pytest.mark.parametrize("compile_s", [0, 14])
def test_the_launch_time_and_the_price_are_learned_whatever_compiles(mode, has_workers, compile_s):
    effects = replace(UNEVEN, has_workers=has_workers, compile_s=compile_s)
    server = on_a_gpu(30, seqs=32, effects=effects, **mode)
    chunks_of(server, 20_000, prompts=12)
    model = server.guard.control.model
    assert model.launch.measured_s == pytest.approx(0.030, rel=0.1)
    assert model.price.of(0, 8000) == pytest.approx(server.cost.alone_seconds(8000), rel=0.25)


def test_where_the_host_is_the_limit_steps_stay_in_graphs(mode):
    server = on_a_gpu(100, **mode)
    chunks_of(server, 8000, prompts=6)
    sizes = chunks_of(server, 8000, prompts=4)
    assert 256 < median(sizes) <= max(sizes) < 512


def test_where_graphs_are_small_steps_are_large_enough_to_hide_their_launch(mode):
    server = on_a_gpu(30, cases.SMOOTH.cost, seqs=32, **mode)
    chunks_of(server, 20_000, prompts=2)
    steps = prefill(server, "long", 20_000)
    assert median(tokens for tokens, _ in steps) > 600
    assert all(seconds < 0.065 for _, seconds in steps)


def test_a_short_prompt_takes_two_graphs_rather_than_one_launch(mode):
    server = on_a_gpu(30, target_ms=50, **mode)
    chunks_of(server, 20_000, prompts=2)
    assert chunks_of(server, 900) == [511, 389]


def test_a_host_that_has_become_faster_is_tried_again():
    server = on_a_gpu(300, seqs=32)
    chunks_of(server, 2000, prompts=2)
    assert max(chunks_of(server, 2000)) < 64
    server.cost = replace(server.cost, launch_ms=3)
    chunks_of(server, 2000, prompts=12)
    assert max(chunks_of(server, 2000)) > 300


def test_steps_end_on_the_sizes_of_a_coarse_grid(release):
    if release < (0, 36):
        pytest.skip("the coarse grid came in 0.36.0")
    server = on_a_gpu(
        30, cases.SMOOTH.cost, target_ms=50, effects=Effects(), **graph_arguments(True)
    )
    chunks_of(server, 20_000)
    steps = prefill(server, "long", 40_000)[:-1]
    assert {1 + tokens for tokens, _ in steps} <= set(server.clock.graphs.sizes)
    assert 0.035 < median(seconds for _, seconds in steps) <= 0.05


@pytest.mark.parametrize(("launch_ms", "lines"), [(30, 1), (1, 0)])
def test_a_costly_jump_is_logged_once(log, launch_ms, lines):
    server = on_a_gpu(launch_ms, seqs=64)
    chunks_of(server, 30_000, prompts=8)
    assert log.text.count("a step of over 128 tokens has no CUDA graph") == lines
    assert log.text.count("With --max-cudagraph-capture-size 512") == lines


@pytest.mark.long_run
@pytest.mark.parametrize("target_ms", [None, 50])
def test_a_steep_jump(play_both, target_ms):  # noqa: F811
    _, alone = play_both(cases.steep_jump(target_ms), target_ms)
    assert named(alone, "long")[0].ttft_ms <= 4600
    runs = play_both(cases.steep_jump(target_ms, seconds=30), target_ms)
    assert_inside_the_bound(*runs, has_target=bool(target_ms))


@pytest.mark.long_run
@pytest.mark.parametrize("seed", [0, 1])
def test_a_target_that_the_decodes_alone_miss_keeps_the_bound(play_both, seed):  # noqa: F811
    assert_inside_the_bound(*play_both(cases.decodes_above_the_target(seed), 50), has_target=True)


@pytest.mark.long_run
@pytest.mark.parametrize(
    ("launch_ms", "trace"), [(12, graphs.mixed(12, seed=0)), (30, graphs.chat_clients(seed=0))]
)
def test_a_small_model_gains(play_both, launch_ms, trace):  # noqa: F811
    small = graphs.on_a_gpu(graphs.SMALL, launch_ms)
    pair = beside_stock(trace, small, async_scheduling=True)
    theirs, ours = (times_of(run.results) for run in play_both(pair))
    assert ours.mean_request_s <= 0.85 * theirs.mean_request_s
    assert ours.total_s <= 1.02 * theirs.total_s


def test_a_recording_gives_the_graphs_and_the_launch_time(tmp_path, mode):
    arguments = {"max_num_seqs": 32, "max_cudagraph_capture_size": 256, **mode}
    trace = load_trace("poisson:rate=3,prompt=100-3000,output=20,requests=80")
    simulation = Simulation(Job(trace, REFERENCE, arguments | {"record_trace": str(tmp_path)}))
    simulation.run()
    simulation.engines[0].guard.close()
    recording = load_recording(tmp_path)
    server = RecordedServer(recording, recording.latest)
    assert server.settings.values()["max_cudagraph_capture_size"] == 256
    assert server.cost_file().machine.cost.launch_ms == pytest.approx(30, rel=0.2)
