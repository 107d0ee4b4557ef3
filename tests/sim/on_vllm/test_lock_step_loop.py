"""The simulator's ranks, under stock."""

from dataclasses import replace

import pytest

from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.job import Job, Window
from patcher.lab.sim.run import Simulation
from tests.policy.on_vllm.adaptive.cases import Traffic

SMALL = replace(REFERENCE, shape=replace(REFERENCE.shape, kv_tokens=50_000, max_model_len=32_768))
DUMMY_S = REFERENCE.cost.step_seconds([1], [0])


def run(traffic, ranks=2, **arguments):
    job = Job(traffic.trace(), SMALL, arguments, window=Window(count=10**6), lock_step_ranks=ranks)
    return Simulation(job).run()


def test_idle_ranks_run_dummy_steps_until_they_next_meet():
    traffic = Traffic()
    traffic.add("first", 0, 100, 2)
    traffic.add("during a dummy step", 4.5 * DUMMY_S, 100, 1)
    traffic.add("after the wave", 10, 100, 1)
    _, during, after = run(traffic, async_scheduling=False).results
    assert during.scheduled_s - during.arrival_s == pytest.approx(0.5 * DUMMY_S, rel=0.02)
    assert after.scheduled_s == after.arrival_s


def beside_decodes(ranks):
    traffic = Traffic()
    for number in range(8 * ranks):
        traffic.add(f"decode {number}", 0, 100, 250)
    traffic.chat(12, 0.2, 2.5, (1000, 3000), 1)
    return traffic


def times_of_prefills(run):
    return sorted({step.scheduled_s for step in run.step_records if step.chunks})


def test_a_prefill_interval_is_kept_by_all_ranks_together(mode):
    traffic = beside_decodes(2)
    usual, spaced = (
        times_of_prefills(run(traffic, prefill_schedule_interval=n, **mode)) for n in (1, 20)
    )
    assert len(spaced) < 0.7 * len(usual)


def test_vllms_prefill_hold_gathers_prefills_on_the_modelled_clock(release, mode):
    if release < (0, 36):
        pytest.skip("this release has no prefill hold")
    traffic, held = (
        beside_decodes(4),
        {"prefill_hold_ttft_weight": 0.2, "enable_prefill_hold": True},
    )
    usual, first, again = (run(traffic, 4, **mode, **more) for more in ({}, held, held))
    assert len(times_of_prefills(first)) < 0.8 * len(times_of_prefills(usual))
    assert times_of_prefills(first) == times_of_prefills(again)
    assert not any(result.failed for result in first.results)
