"""The simulator's shortcuts change no result, or hardly any in a rough run."""

from dataclasses import replace

import pytest

from benchmarks.quality.regret.bound import times_of
from benchmarks.quality.regret.draws import draw, jobs_for
from patcher.lab.engine import shortcuts
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.job import Job
from patcher.lab.sim.run import Simulation
from patcher.lab.workload import load_trace

DENSE = replace(draw(0), hybrid_block=None, host_tier=None, mix="chat", mean_output=120)


@pytest.mark.parametrize(
    ("changes", "replicas"),
    [
        ({"kv_prompts": 1.2, "load": 3, "clients": None, "sharing": "none"}, 1),
        ({"kv_prompts": 8, "clients": 5, "sharing": "conversations"}, 1),
        ({"kv_prompts": 8, "clients": None, "sharing": "system prompts"}, 2),
    ],
)
def test_results_are_the_same_with_and_without(mode, monkeypatch, changes, replicas):
    coast, skipped = shortcuts.coast, []
    monkeypatch.setattr(shortcuts, "coast", lambda *both: skipped.append(coast(*both)))
    for job in jobs_for(replace(DENSE, overlapped=mode["async_scheduling"], **changes)):
        cost = replace(job.machine.cost, front_end_per_token_us=3)
        machine = replace(job.machine, cost=cost)
        short = replace(job, trace=job.trace.select(0, 14), machine=machine, replicas=replicas)
        assert Simulation(short).run() == Simulation(short, shortcuts=False).run()
    assert skipped


@pytest.mark.parametrize("host_tier", [None, 3])
def test_a_rough_run_skips_steps_under_a_policy_and_comes_close(mode, monkeypatch, host_tier):
    coast, skipped = shortcuts.coast, []
    monkeypatch.setattr(shortcuts, "coast", lambda *both: skipped.append(coast(*both)))
    changes = {"kv_prompts": 8, "clients": 3, "host_tier": host_tier}
    job = jobs_for(replace(DENSE, overlapped=mode["async_scheduling"], **changes)).ours
    job = replace(job, trace=job.trace.select(0, 14))
    exact = Simulation(job).run()
    assert not skipped
    rough = Simulation(replace(job, rough=True)).run()
    assert skipped
    assert times_of(rough.results) == pytest.approx(times_of(exact.results), rel=0.15)


@pytest.fixture
def skipped_sizes(monkeypatch):
    coast, sizes = shortcuts.coast, set()

    def note_sizes(engine, last, steps):
        sizes.update(last.tokens.values())
        coast(engine, last, steps)

    monkeypatch.setattr(shortcuts, "coast", note_sizes)
    return sizes


def test_a_rough_run_lets_a_policy_size_every_chunk(mode, skipped_sizes):
    """Repeating its last one would flatter its mean TTFT."""
    arguments = {"prefill_policy": "adaptive", **mode}
    job = Job(load_trace("mixed").select(0, 30), REFERENCE, arguments, patched=True)
    exact, rough = (Simulation(replace(job, rough=each)).run() for each in (False, True))
    assert skipped_sizes == {1}
    assert times_of(rough.results) == pytest.approx(times_of(exact.results), rel=0.15)


@pytest.mark.parametrize(
    ("budget", "threshold", "changes"),
    [
        (2048, 128, {"kv_prompts": 1.5, "load": 3, "clients": None, "sharing": "system prompts"}),
        (512, 0, {"kv_prompts": 3, "clients": 6, "sharing": "conversations"}),
    ],
)
def test_stocks_small_chunks_are_skipped_too(mode, skipped_sizes, budget, threshold, changes):
    job = jobs_for(replace(DENSE, overlapped=mode["async_scheduling"], **changes)).stock
    knobs = {"max_num_batched_tokens": budget, "long_prefill_token_threshold": threshold}
    job = replace(job, trace=job.trace.select(0, 20), arguments={**job.arguments, **knobs})
    assert Simulation(job).run() == Simulation(job, shortcuts=False).run()
    assert max(skipped_sizes) > 1


def test_stocks_cache_aware_window_sees_the_same_hits(mode, release):
    if release < (0, 34):
        pytest.skip("the window came with 0.34.0")
    changes = {"kv_prompts": 3, "clients": 12, "sharing": "conversations", "mean_output": 20}
    job = jobs_for(replace(DENSE, overlapped=mode["async_scheduling"], **changes)).stock
    job = replace(job, trace=job.trace.select(0, 60))
    window = {"cache_aware_admission_window": 64, "cache_aware_admission_threshold": 0.0}
    reordered = replace(job, arguments={**job.arguments, **window})
    run = Simulation(reordered).run()
    assert run == Simulation(reordered, shortcuts=False).run()
    assert run != Simulation(job).run()
