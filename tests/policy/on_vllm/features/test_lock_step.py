"""`adaptive` on data-parallel ranks of an MoE model."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from statistics import quantiles
from types import SimpleNamespace
from unittest import mock

import pytest
from torch import distributed
from vllm._prefill.features.lock_step import LockStep
from vllm.v1.engine import core

from benchmarks.quality.regret.bound import beside_stock, shares_of_bound, times_of
from patcher.lab.engine.core import build_config, lock_step_arguments
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.run import Simulation
from tests.policy.on_vllm.adaptive.cases import Traffic, machine
from tests.policy.on_vllm.harness import DENSE, Server, adaptive

ADAPTIVE = {"prefill_policy": "adaptive"}
FROM_A_PROFILE = ADAPTIVE | {"prefill_profile_knobs": "prefill_policy"}
TWO = lock_step_arguments(2)
# With this setting there is no hold, and steps that are not told to throttle take prefills.
UNHELD = {"prefill_schedule_interval": 2}
SMALL = machine(shape={"kv_tokens": 100_000})


@pytest.fixture
def newest(release):
    if release < (0, 36):
        pytest.skip("this release's ranks share no state")


def simulation(traffic, ranks, side="ours", **arguments):
    job = getattr(beside_stock(traffic.trace(), SMALL, **arguments), side)
    return Simulation(replace(job, lock_step_ranks=ranks))


def p99_gap_s(results):
    return quantiles([gap for result in results for gap in result.gaps_s], n=100)[-1]


def test_before_ranks_share_state_a_profile_falls_back_and_a_flag_is_refused(release, log):
    if release >= (0, 36):
        assert Server(**FROM_A_PROFILE, **TWO).policy
        return
    assert Server(**FROM_A_PROFILE, **TWO).policy is None
    assert "falls back to stock: on data-parallel MoE" in log.text
    with pytest.raises(ValueError, match=r"needs vLLM 0\.36\.0"):
        build_config(DENSE, **ADAPTIVE, **TWO)


def test_other_servers_have_none_of_it(newest):
    for server in (Server(**ADAPTIVE), Server(**ADAPTIVE, data_parallel_size=2), Server(**TWO)):
        assert server.scheduler.collect_dp_state() is None
        assert not (server.policy and LockStep in map(type, server.policy.planner.features))


def test_a_rank_does_not_learn_a_neighbours_chunk_as_its_own_cost(newest, mode):
    traffic = Traffic()
    traffic.add("decode", 0, 1000, 300)
    traffic.add("long", 0.2, 60_000, 1)
    ranks = simulation(traffic, 2, target_itl_ms=60, **mode)
    decode, _ = ranks.run().results
    assert max(decode.gaps_s) > 0.05
    work = importlib.import_module("vllm._prefill.adaptive.step_time")
    alone = work.Work(work.Decodes(1, 1200, 1200, 1))
    learned_s = ranks.engines[0].policy.planner.model.predict(alone)
    assert learned_s == pytest.approx(REFERENCE.cost.step_seconds([1], [1200]), rel=0.15)


def test_a_prefill_fills_a_step_that_another_rank_has_made_long(newest):
    ranks = [Server(**adaptive(20), **TWO, **UNHELD, budget=8192) for _ in range(2)]
    ours, neighbour = ranks

    def step_s(neighbour_needs_s):
        ours.step()
        rank = neighbour.policy.planner.feature(LockStep)
        rank.notes = rank.notes._replace(needs_s=neighbour_needs_s)
        rows = [rank.scheduler.collect_dp_state() for rank in ranks]
        ours.scheduler.update_dp_state(rows, all_idle=False)
        return ours.durations[-1]

    ours.submit("decode", 100, 1000)
    ours.submit("long", 100_000)
    for needs_s, expected_s in ((0, 0.02), (0.1, 0.1), (0, 0.02)):
        assert [step_s(needs_s) for _ in range(12)][-1] == pytest.approx(expected_s, rel=0.1)


def test_a_requests_own_target_holds_on_every_rank(newest, mode):
    traffic = Traffic()
    traffic.add("tight", 0, 1000, 400, target_itl_ms=25)
    traffic.add("so that steps are timed", 0, 9000, 1)
    traffic.add("long", 1, 40_000, 1)
    results = simulation(traffic, 2, target_itl_ms=200, min_target_itl_ms=10, **mode).run().results
    assert 0.02 < p99_gap_s(results[:1]) < 1.2 * 0.025


def test_four_ranks_pause_less_than_stocks_and_keep_the_bound(newest):
    traffic = Traffic()
    traffic.chat(12, 0, 5, (200, 1500), (50, 150))
    traffic.chat(1, 1, 5, (16_000, 32_000), 20)
    stock, ours = (
        simulation(traffic, 4, side, async_scheduling=True).run().results
        for side in ("stock", "ours")
    )
    assert p99_gap_s(ours) < 0.5 * p99_gap_s(stock)
    assert max(shares_of_bound(times_of(ours), times_of(stock)).values()) <= 1


@pytest.mark.parametrize("asked", [False, True])
def test_a_rank_under_stock_is_held_only_if_that_was_asked_for(newest, asked):
    scheduler = Server(**TWO, dp_sync_interval=1, enable_prefill_hold=asked).scheduler
    with mock.patch.object(scheduler.prefill_hold.policy, "_decide", return_value="wait"):
        scheduler.update_dp_state([scheduler.collect_dp_state()] * 2, all_idle=False)
    assert scheduler.prefill_hold.hold == asked


@pytest.mark.parametrize(("asked", "weight"), [(False, 8), (True, 2)])
def test_our_hold_favours_prompts_and_an_operators_own_is_left_alone(newest, asked, weight):
    server = Server(**ADAPTIVE, **TWO, enable_prefill_hold=asked, prefill_hold_ttft_weight=2)
    assert server.scheduler.prefill_hold.policy.ttft_weight == weight


def test_a_late_prompt_lifts_the_hold_on_every_rank(newest):
    ranks = [Server(**ADAPTIVE, **TWO) for _ in range(2)]
    ranks[0].submit("decode", 100, 1000)
    ranks[0].submit("long", 100_000)

    def holds():
        ranks[0].step()
        rows = [rank.scheduler.collect_dp_state() for rank in ranks]
        for scheduler in (rank.scheduler for rank in ranks):
            with mock.patch.object(scheduler.prefill_hold.policy, "_decide", return_value="wait"):
                scheduler.update_dp_state(rows, all_idle=False)
        return [rank.scheduler.prefill_hold.hold for rank in ranks]

    assert [holds() for _ in range(5)][-1] == [True, True]
    ranks[0].now += 60
    assert holds() == [False, False]


def test_vllm_refuses_at_start_a_rank_that_would_share_less(newest):
    from vllm.config.utils import hash_config  # as vLLM's handshake compares

    def hash_of(**arguments):
        return hash_config(build_config(DENSE, **TWO, **arguments).parallel_config)

    assert hash_of() == hash_of() != hash_of(**ADAPTIVE) == hash_of(**FROM_A_PROFILE)


def meet(servers):
    """vLLM's own meeting of ranks, over its own collective. Returns what each rank learns."""
    store = distributed.HashStore()

    def rank(number):
        scheduler = servers[number].scheduler
        group = distributed.ProcessGroupGloo(store, number, len(servers), timedelta(seconds=20))
        engine = SimpleNamespace(
            scheduler=scheduler,
            vllm_config=scheduler.vllm_config,
            dp_group=group,
            dp_sync_interval=scheduler.vllm_config.parallel_config.dp_sync_interval,
            step_counter=1,
            pending_pause=False,
            enable_fault_tolerance=False,
        )
        answers = []
        for _ in range(12):
            servers[number].step()
            is_busy = scheduler.has_unfinished_requests()
            answers.append(core.DPEngineCoreProc._has_global_unfinished_reqs(engine, is_busy))
        return answers

    with ThreadPoolExecutor(len(servers)) as threads:
        return list(threads.map(rank, range(len(servers))))


@pytest.mark.parametrize(
    "others", [{"enable_prefill_hold": True}, {"prefill_schedule_interval": 2}]
)
@pytest.mark.parametrize("fault", ["before_plan", "compare_notes", "notes", "stock from the start"])
def test_a_rank_that_falls_back_hangs_nobody(newest, fault, others):
    sound, arguments = Server(**ADAPTIVE, **TWO), TWO | others
    if fault == "stock from the start":
        other = Server(dp_sync_interval=1, **arguments)
    else:
        other = Server(**ADAPTIVE, **arguments)
        other.guard.faults.is_strict = False
        if fault == "notes":
            other.policy.planner.feature(LockStep).on_scheduled = mock.Mock()
            other.policy.planner.feature(LockStep).notes = SimpleNamespace(numbers=lambda: [1.0])
        else:
            setattr(
                other.policy.planner.feature(LockStep), fault, mock.Mock(side_effect=RuntimeError)
            )
    sound.submit("a", 6000, 3)
    other.submit("b", 6000, 5)
    first, second = meet([sound, other])
    assert first == second
    assert (first[0], first[-1]) == (True, False)
    assert (sound.finished, other.finished) == (["a"], ["b"])
    assert sound.policy
    assert other.policy is None
