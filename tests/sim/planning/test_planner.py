"""What the planner makes of runs. `test_command.py` has it on vLLM's scheduler."""

import gc
from concurrent.futures import Future
from dataclasses import replace

import pytest

from patcher.lab.report.plan_text import format_plan
from patcher.lab.results import RequestResult, Targets
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.job import Run
from patcher.lab.sim.planning.planner import Planner, Question
from patcher.lab.sim.planning.search import Replica
from patcher.lab.sim.pool import SettingRefused
from patcher.lab.workload import Request, Trace, load_trace
from patcher.lab.workload.prefix_tree import PrefixTree

TRACE = Trace("t", "test", [Request(str(n), n, 100, 1, 0, 0) for n in range(100)], PrefixTree())


class Scripted:
    """Five requests wait `tail_s` on fewer than three replicas; all are slow on one."""

    def __init__(self, tail_s):
        self.tail_s = tail_s

    def submit(self, job):
        results = [RequestResult(r.id, r.arrival_s, r.prompt_tokens) for r in job.trace.requests]
        for number, result in enumerate(results):
            tail_s = self.tail_s if job.replicas < 3 and number < 5 else 0
            result.scheduled_s = result.arrival_s + (5 if job.replicas == 1 else 0.1) + tail_s
            result.add_tokens(result.scheduled_s)
        future = Future()
        future.set_result(Run(results, 0, routed=[len(results) // job.replicas] * job.replicas))
        return future


def planner(*replicas, trace=TRACE, tpot_ms=None, **options):
    replicas = replicas or [Replica("small", 1, REFERENCE), Replica("large", 2, REFERENCE)]
    return Planner(Question(trace, Targets(1000, tpot_ms), 0.9, replicas, 16, 0, **options))


@pytest.mark.parametrize(("tail_s", "replicas"), [(30, 2), (300, 3)])
def test_a_fleet_that_leaves_work_until_long_after_the_trace_does_not_hold(tail_s, replicas):
    assert {each.replicas for each in planner().plan(Scripted(tail_s)).options} == {replicas}


@pytest.mark.parametrize(("tpot_ms", "target_ms"), [(None, None), (50, 45), (200, None)])
def test_adaptives_target_follows_the_tpot_limit_unless_such_steps_would_cost_the_ttft(
    tpot_ms, target_ms
):
    options = planner(tpot_ms=tpot_ms).plan(Scripted(0)).options
    ours = {each.knobs.get("target_itl_ms") for each in options if each.policy == "adaptive"}
    assert ours == {target_ms}


@pytest.mark.parametrize(("routed", "is_tried"), [([60, 40], False), ([95, 5], True)])
def test_other_routing_is_tried_where_prefixes_crowd_one_replica(routed, is_tried):
    routings = set()

    class Routes(Scripted):
        def submit(self, job):
            routings.add(job.routing)
            future = super().submit(job)
            future.result().routed = routed if job.replicas == 2 else [1]
            return future

    trace = load_trace("trace-round1")
    trace = replace(trace, requests=[each._replace(session=None) for each in trace.requests])
    planner(Replica("gpu", 1, REFERENCE), trace=trace.scale_time(10)).plan(Routes(3000))
    assert ("power_of_two" in routings) == is_tried


class HoldsAloneIf(Scripted):
    """Otherwise it takes two replicas."""

    def __init__(self, is_enough):
        self.tail_s, self.is_enough = 0, is_enough

    def submit(self, job):
        return super().submit(replace(job, replicas=3) if self.is_enough(job) else job)


def test_stock_gets_its_cache_aware_window():
    simulator = HoldsAloneIf(lambda job: "cache_aware_admission_window" in job.arguments)
    trace = load_trace("trace-round1").scale_time(100)
    best = planner(Replica("gpu", 1, REFERENCE), trace=trace).plan(simulator).options[0]
    assert (best.policy, best.gpus, best.vllm_flags["cache_aware_admission_window"]) == (
        "stock",
        1,
        64,
    )


@pytest.mark.parametrize("hold", [True, False])
def test_ranks_are_tried_with_and_without_the_hold_even_where_adaptive_is_refused(hold):
    def is_enough(job):
        if job.patched and job.lock_step_ranks > 1:
            raise SettingRefused("not on this release")
        return job.lock_step_ranks == 2 and job.arguments.get("enable_prefill_hold", False) == hold

    plan = planner(Replica("gpu", 2, REFERENCE, ranks=2)).plan(HoldsAloneIf(is_enough))
    [best] = plan.options
    assert (best.gpus, best.data_parallel_size, best.tensor_parallel_size) == (2, 2, 1)
    assert best.vllm_flags.get("enable_prefill_hold", False) == hold
    assert "1 x 1, DP 2" in format_plan(plan)


@pytest.mark.parametrize("helps", [True, False])
def test_an_fp8_cache_is_a_marked_row_where_it_saves_gpus_and_is_never_the_answer(helps):
    narrow = Replica("gpu", 1, replace(REFERENCE, name="narrow"), fp8=True)
    simulator = HoldsAloneIf(lambda job: helps and job.machine.name == "narrow")
    plan = planner(Replica("gpu", 1, REFERENCE), narrow).plan(simulator)
    assert [each.gpus for each in plan.options] == [2, 2]
    assert [each.gpus for each in plan.fp8_options] == [1] * helps
    assert ("fp8 KV, changes output" in format_plan(plan)) == helps


def test_prices_decide_the_order_and_stock_wins_a_tie():
    def order(**options):
        found = planner(**options).plan(Scripted(0)).options
        return [(each.gpu, each.policy, each.cost_per_hour) for each in found[:2]]

    assert order() == [("small", "stock", None), ("small", "adaptive", None)]
    assert order(prices={"small": 3, "large": 1})[0] == ("large", "stock", 4)


class MissesFiveIf(Scripted):
    def __init__(self, is_worse):
        self.is_worse = is_worse

    def submit(self, job):
        self.tail_s = 30 * self.is_worse(job)
        return super().submit(job)


def test_of_two_fleets_of_one_size_the_surer_is_the_answer():
    plan = planner(Replica("gpu", 1, REFERENCE)).plan(MissesFiveIf(lambda job: not job.patched))
    assert [(each.policy, each.gpus) for each in plan.options] == [("adaptive", 2), ("stock", 2)]


def test_stock_is_run_on_the_layout_that_served_adaptive_better():
    class OnRanksOnlyStockHolds(MissesFiveIf):
        def submit(self, job):
            if job.patched and job.lock_step_ranks > 1:
                raise SettingRefused("not on this release")
            return super().submit(job)

    replicas = Replica("gpu", 2, REFERENCE, ranks=2), Replica("gpu", 2, REFERENCE)
    plan = planner(*replicas).plan(OnRanksOnlyStockHolds(lambda job: job.lock_step_ranks > 1))
    rows = [(o.policy, o.data_parallel_size, o.summary["inside_targets"]) for o in plan.options]
    assert rows == [("stock", 1, 1), ("adaptive", 1, 1)]


@pytest.mark.parametrize("loses_hits", [False, True])
def test_a_host_tier_is_tried_where_hits_were_lost(loses_hits):
    tiers = set()

    class Caches(Scripted):
        def submit(self, job):
            tiers.add("kv_offloading_size" in job.arguments)
            run = (future := super().submit(job)).result()
            for result in run.results:
                result.cached_tokens = 0 if loses_hits else result.prompt_tokens
            run.computed_tokens = sum(result.prompt_tokens for result in run.results)
            return future

    trace = load_trace("trace-round1").scale_time(100)
    question = Question(trace, Targets(1000), 0.9, [Replica("gpu", 1, REFERENCE)], 16, 512)
    Planner(question).plan(Caches(0))
    assert (True in tiers) == loses_hits


def test_ctrl_c_keeps_the_fleets_that_have_held():
    def stop_after(runs):
        left = iter(range(runs))

        def progress():
            if next(left, None) is None:
                raise KeyboardInterrupt

        return planner().plan(Scripted(0), progress)

    plan = stop_after(5)
    assert plan.interrupted
    assert [(each.replicas, each.inside_targets_if_slower) for each in plan.options] == [(2, None)]
    with pytest.raises(KeyboardInterrupt):
        stop_after(1)
    # The interrupted tasks log when they are collected, and Python 3.11's `ast.parse` fails if
    # that happens inside it.
    gc.collect()
