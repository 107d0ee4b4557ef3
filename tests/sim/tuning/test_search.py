"""The search on made-up landscapes, whose optimum is known."""

import signal
from concurrent.futures import Future
from dataclasses import replace
from itertools import count, product
from math import log2

import pytest

from patcher.errors import UserError
from patcher.lab.report.tuning_text import format_tuning, verdict_lines
from patcher.lab.results import RequestResult, Targets
from patcher.lab.sim.cost import REFERENCE, REFERENCE_HYBRID, DefaultGraphs
from patcher.lab.sim.job import Run
from patcher.lab.sim.pool import SettingRefused
from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.space import families
from patcher.lab.sim.tuning.trials import Problem
from patcher.lab.sim.tuning.tuner import tune
from patcher.lab.workload import load_trace
from patcher.serve.knobs.resolve import resolve
from patcher.serve.launch.plan import plan_launch

TRACE = load_trace("mixed").select(limit=40)
TURNS = load_trace("trace-round1").select(limit=40)
TARGETS = Targets(ttft_ms=1000, tpot_ms=50)


class Landscape:
    """A simulator in which TTFTs rise evenly up to `worst_ms(knobs, slowdown, rate multiple)`."""

    def __init__(self, worst_ms):
        self.worst_ms, self.jobs = worst_ms, []

    def submit(self, job):
        self.jobs.append(job)
        slowdown = job.machine.cost.step_seconds([1], [0]) / REFERENCE.cost.step_seconds([1], [0])
        rate = TRACE.requests[-1].arrival_s / job.trace.requests[-1].arrival_s
        future = Future()
        try:
            worst_s = self.worst_ms(job.arguments, round(slowdown, 3), rate) / 1000
        except UserError as error:
            future.set_exception(error)
            return future
        results = [RequestResult(r.id, r.arrival_s, r.prompt_tokens) for r in job.trace.requests]
        for number, result in enumerate(results, start=1):
            first_s = result.arrival_s + worst_s * number / len(results)
            result.add_tokens(first_s)
            result.add_tokens(first_s + 0.01)
        future.set_result(Run(results, 0))
        return future


def tuned(worst_ms, objective="score", current=None, machine=REFERENCE, runs=70, **options):
    problem = Problem(TRACE, machine, TARGETS, objective, 0.9, {})
    return tune(problem, current and Candidate.of(current), Landscape(worst_ms), runs, **options)


def verdict(tuning):
    return " ".join(verdict_lines(tuning))


def bowl(**best):
    def worst_ms(knobs, slowdown, rate):
        distances = (abs(log2(knobs[k] / v)) if knobs.get(k) else 20 for k, v in best.items())
        return slowdown * rate * (500 + 100 * sum(distances))

    return worst_ms


@pytest.mark.parametrize(
    ("policy", "best"),
    [
        ("adaptive", {"target_itl_ms": 35, "max_num_seqs": 12}),
        ("slots", {"max_num_partial_prefills": 8, "max_num_batched_tokens": 2048}),
        ("stock", {"max_num_seqs": 10, "max_num_batched_tokens": 768}),
    ],
)
def test_an_optimum_away_from_every_seed_is_found(policy, best):
    tuning = tuned(bowl(**best))
    assert tuning.winner.policy == policy
    assert tuning.winner.knobs.items() >= best.items()
    assert ("Stock vLLM wins" in verdict(tuning)) == (policy == "stock")
    assert tuning.simulations <= 95


def test_adaptive_is_tried_with_no_target():
    def worst_ms(knobs, *_):
        is_adaptive = knobs.get("prefill_policy") == "adaptive"
        return 10 if is_adaptive and "target_itl_ms" not in knobs else 900

    winner = tuned(worst_ms).winner
    assert (winner.policy, winner.knobs.get("target_itl_ms")) == ("adaptive", None)


def test_a_winner_on_a_cliff_gives_way_to_one_that_survives():
    def worst_ms(knobs, slowdown, rate):
        if "max_num_partial_prefills" in knobs:
            return 300 if slowdown <= 1 else 5000
        return 500 if "target_itl_ms" in knobs else 2000

    tuning = tuned(worst_ms)
    assert (tuning.winner.policy, tuning.fragile.policy) == ("adaptive", "slots")
    assert tuning.fragile.value > tuning.winner.value == tuning.winner.value_if_slower
    assert "falls behind if real steps are 20% slower or faster" in verdict(tuning)


def test_a_tie_goes_to_the_simpler_setting_and_each_policys_best_is_shown():
    def worst_ms(knobs, slowdown, rate):
        return 1120 * (1 if "max_num_partial_prefills" in knobs else slowdown)

    tuning = tuned(worst_ms, "share", runs=30)
    assert (tuning.winner.knobs, tuning.winner.vllm_flags) == ({}, {})
    shown = {name: (each.policy, each.value) for name, each in tuning.contenders.items()}
    assert all(shown[f"best {name}"] == (name, 0.875) for name in ("stock", "adaptive", "slots"))
    assert "policy wins" not in verdict(tuning)
    assert "The best slots column is safer if the real machine is slower: 87.5%" in verdict(tuning)


def test_a_knob_that_gains_nothing_is_dropped():
    def worst_ms(knobs, *_):
        is_adaptive = knobs.get("prefill_policy") == "adaptive"
        return (
            500 - 100 * len(knobs.keys() & {"target_itl_ms", "max_num_seqs"})
            if is_adaptive
            else 5000
        )

    assert tuned(worst_ms, "share", runs=30).winner.knobs == {"prefill_policy": "adaptive"}


@pytest.mark.parametrize(
    ("flag", "changes", "is_tried"),
    [
        ("long_prefill_token_threshold_adaptive", {}, True),
        ("cache_aware_admission_window", {}, True),
        ("cache_aware_admission_window", {"vllm": "0.33.0"}, False),
        ("cache_aware_admission_window", {"trace": TRACE}, False),
        ("enable_prefill_hold", {"ranks": 8}, True),
        ("enable_prefill_hold", {"ranks": 8, "vllm": "0.35.0"}, False),
        ("enable_prefill_hold", {}, False),
    ],
)
def test_stocks_own_flags_are_searched_where_they_exist_and_matter(flag, changes, is_tried):
    problem = replace(Problem(TURNS, REFERENCE, TARGETS, "share", 0.9, {}), **changes)
    tuning = tune(problem, None, Landscape(lambda knobs, *_: 10 if flag in knobs else 2000), 1)
    assert (tuning.winner.value, flag in tuning.winner.vllm_flags) == (0.5 + is_tried / 2, is_tried)
    assert len(tuning.winner.vllm_flags) <= 2


def test_a_profile_gets_a_winner_without_flags_and_stocks_best_is_still_shown():
    def worst_ms(knobs, *_):
        if "cache_aware_admission_window" in knobs:
            return 10
        return 1250 if knobs.get("prefill_policy") == "adaptive" else 2000

    problem = Problem(TURNS, REFERENCE, TARGETS, "share", 0.9, {})
    tuning = tune(problem, None, Landscape(worst_ms), 1, for_a_profile=True)
    assert (tuning.winner.policy, tuning.contenders["best stock"].value) == ("adaptive", 1)
    assert "flags that a profile cannot hold" in verdict(tuning)
    assert "--cache-aware-admission-window" in format_tuning(tuning)


def test_unmet_targets_are_reported_with_how_near_the_best_came():
    tuning = tuned(lambda knobs, *_: 2000 if "target_itl_ms" in knobs else 4000, "share")
    assert (tuning.meets_targets, tuning.winner.value) == (False, 0.5)
    assert "holds 50.0% of requests inside them, not 90.0%" in verdict(tuning)
    assert "limits 1.80 times as high" in verdict(tuning)


def test_the_search_has_a_direction_where_no_request_is_inside():
    shape = bowl(target_itl_ms=35, max_num_seqs=12)
    tuning = tuned(lambda *conditions: 1000 * shape(*conditions), "share")
    assert (tuning.winner.value, tuning.winner.knobs["target_itl_ms"]) == (0, 35)


def test_the_highest_rate_is_found_to_within_a_step():
    tuning = tuned(bowl(target_itl_ms=35), "rate")
    exact = 1000 / (0.9 * 500) * len(TRACE.requests) / TRACE.requests[-1].arrival_s
    assert exact / 1.045 < tuning.winner.value <= exact
    assert exact / 1.2 / 1.045 < tuning.winner.value_if_slower <= exact / 1.2
    assert tuning.contenders["best stock"].value < exact / 4
    assert "burst" not in verdict(tuning)


@pytest.mark.parametrize(
    ("ms", "words"), [(1, "highest rate tried"), (900, "a burst"), (9000, "No rate tried")]
)
def test_a_rate_beyond_the_range_is_said_to_be(ms, words):
    assert words in verdict(tuned(lambda *_: ms, "rate"))


def test_what_vllm_refuses_is_left_out_and_the_current_setting_may_be():
    def worst_ms(knobs, *conditions):
        if knobs.get("prefill_policy") == "adaptive":
            raise SettingRefused("not here")
        return bowl(max_num_partial_prefills=3)(knobs, *conditions)

    tuning = tuned(worst_ms, current=resolve({}, {}, "adaptive"))
    assert (tuning.winner.policy, tuning.current_refused) == ("slots", "not here")
    assert "current" not in tuning.contenders
    assert all(point.policy != "adaptive" for point in tuning.tried)


def test_a_current_setting_off_the_ladders_can_win():
    current = resolve({"max_num_seqs": 37, "max_cudagraph_capture_size": 40}, {})
    tuning = tuned(
        lambda knobs, *_: 10 if knobs.get("max_num_seqs") == 37 else 900, current=current
    )
    assert tuning.winner.knobs == {"max_num_seqs": 37, "max_cudagraph_capture_size": 40}
    assert "no need to change it" in verdict(tuning)


def test_the_host_tier_is_searched_for_stock_too():
    problem = Problem(TRACE, REFERENCE, TARGETS, "score", 0.9, {}, host_memory_gib=64)
    tuning = tune(problem, None, Landscape(bowl(kv_offloading_size=32, target_itl_ms=35)), 100)
    tiers = {name: each.knobs.get("kv_offload_gib") for name, each in tuning.contenders.items()}
    assert tiers == {"tuned": 32, "best stock": 32, "best slots": 32, "stock defaults": None}


def test_what_the_operator_chose_is_kept_or_said_to_be_lost():
    own = {"kv_offload_gib": 8, "target_ttft_ms": 700, "shed_late": 1}
    current = resolve(own | {"target_itl_ms": 500}, {})
    assert tuned(bowl(target_itl_ms=35), current=current).winner.knobs.items() >= own.items()
    current = resolve({"kv_offload_gib": 8, "target_ttft_ms": 700, "target_itl_ms": 500}, {})
    tuning = tuned(lambda knobs, *_: 900 if "target_ttft_ms" in knobs else 10, current=current)
    assert (tuning.winner.policy, tuning.winner.knobs["kv_offload_gib"]) == ("stock", 8)
    assert "the winner drops TARGET_TTFT_MS," in verdict(tuning)


@pytest.mark.parametrize(("own", "found"), [(None, 360), (200, 200)])
def test_sessions_get_a_cold_wait_no_longer_than_the_operators(own, found):
    turns = [r._replace(session="a", after=("0",)) for r in TRACE.requests[1:]]
    trace = replace(TRACE, requests=[TRACE.requests[0], *turns])
    current = own and Candidate.of(resolve({"target_itl_ms": 50, "max_cold_wait_s": own}, {}))
    problem = Problem(trace, REFERENCE, TARGETS, "score", 0.9, {})
    tuning = tune(problem, current, Landscape(bowl(max_cold_wait_s=1000)), 60)
    assert tuning.winner.knobs["max_cold_wait_s"] == found
    assert "max_cold_wait_s" not in tuned(bowl(max_cold_wait_s=1000)).winner.knobs


@pytest.mark.parametrize("objective", ["score", "rate"])
@pytest.mark.parametrize("after", [2, 30, 55])
def test_ctrl_c_keeps_the_best_so_far(objective, after):
    calls = count(1)
    tuning = tuned(
        bowl(target_itl_ms=35),
        objective,
        progress=lambda: next(calls) == after and signal.raise_signal(signal.SIGINT),
    )
    assert tuning.interrupted
    assert after <= tuning.simulations < after + 30
    assert tuning.winner.value >= max(each.value for each in tuning.contenders.values())
    assert after == 2 or tuning.winner.policy == "adaptive"
    assert "Interrupted" in format_tuning(tuning)


def test_the_baselines_run_first():
    simulator = Landscape(bowl(max_num_seqs=8))
    problem = Problem(TRACE, REFERENCE, TARGETS, "score", 0.9, {})
    tune(problem, Candidate.of(resolve({"max_num_seqs": 37}, {})), simulator, runs=1)
    assert [job.arguments for job in simulator.jobs[:2]] == [{}, {"max_num_seqs": 37}]


@pytest.mark.parametrize("machine", [REFERENCE, REFERENCE_HYBRID], ids=lambda m: m.name)
def test_serve_accepts_the_ends_of_every_ladder(machine):
    for family in families(Problem(TRACE, machine, TARGETS, "score", 0.9, {})):
        ends = ((0, 1, len(ladder) - 1) for ladder in family.ladders.values())
        for candidate in {family.candidate(position) for position in product(*ends)}:
            environ = {name.upper(): str(value) for name, value in candidate.knobs.items()}
            assert plan_launch(["m"], environ | {"PORT": "1"}).settings.policy == family.policy
            budget = candidate.knobs.get("max_num_batched_tokens", 0)
            assert budget <= machine.default_budget
            assert not machine.shape.hybrid or budget % 1072 == 0


@pytest.mark.parametrize(
    "promised", [{"tenant_header": "x-team"}, {"shed_late": 1, "target_ttft_ms": 900}]
)
def test_no_setting_is_proposed_that_drops_tenants_or_shedding(promised):
    current = resolve({"prefill_policy": "adaptive"} | promised, {})
    tuning = tuned(lambda knobs, *_: 3000 if "prefill_policy" in knobs else 500, current=current)
    assert tuning.winner.knobs.items() >= promised.items()
    assert tuning.contenders["best stock"].value > tuning.winner.value


@pytest.mark.parametrize(
    ("graphs", "capture_size"),
    [
        (DefaultGraphs.BY_SEQUENCES, 512),
        (DefaultGraphs.COARSE_GRID, None),
        (DefaultGraphs.NONE, None),
    ],
)
def test_fewer_sequences_keep_the_graphs_where_they_would_shrink(graphs, capture_size):
    machine = replace(REFERENCE, default_graphs=graphs)
    knobs = tuned(
        lambda knobs, *_: 3 * knobs.get("max_num_seqs", 256), machine=machine
    ).winner.knobs
    assert knobs["max_num_seqs"] < 64
    assert knobs.get("max_cudagraph_capture_size") == capture_size
    drafting = {name.upper(): str(value) for name, value in knobs.items()} | {"MAX_NUM_SEQS": "192"}
    assert plan_launch(["--spec-tokens", "3"], drafting).settings.warnings == []
