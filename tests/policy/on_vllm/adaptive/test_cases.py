"""The right value for each set-up in `cases`, and the bound on a few random ones."""

import math
from dataclasses import replace
from statistics import median

import pytest

from benchmarks.quality.regret.bound import shares_of_bound, times_of
from benchmarks.quality.regret.draws import draw_dense, jobs_for
from patcher.lab.results.summarise import summarise
from patcher.lab.sim.run import Simulation

from . import cases

TARGET_MS = 50


def play(job):
    return Simulation(job).run()


def with_target(job, target_ms=TARGET_MS):
    return replace(job, arguments=job.arguments | {"target_itl_ms": target_ms})


@pytest.fixture
def play_both(stock):
    def both(pair, target_ms=None):
        unpatched = stock(pair.stock.arguments.get("async_scheduling", True))
        stock_job = replace(pair.stock, arguments=pair.stock.arguments | unpatched)
        return play(stock_job), play(with_target(pair.ours, target_ms))

    return both


@pytest.fixture(params=[None, TARGET_MS], ids=["no target", "50 ms"])
def assert_it_keeps_the_bound(play_both, request):
    def check(pair):
        runs = play_both(pair, request.param)
        is_fixed = bool(pair.ours.trace.concurrency)
        assert_inside_the_bound(*runs, has_target=bool(request.param), fixed_clients=is_fixed)

    return check


def assert_inside_the_bound(stock_run, run, **kind):
    ours, theirs = times_of(run.results), times_of(stock_run.results)
    assert max(shares_of_bound(ours, theirs, **kind).values()) <= 1, (ours, theirs)


def named(run, start):
    return [result for result in run.results if result.id.startswith(start)]


def p99_itl_ms(run):
    return summarise(run.results, "modelled")["all"]["itl_ms"]["p99"]


@pytest.mark.long_run
def test_under_a_floor_the_target_gives_way_and_says_so(play_both):
    stock_run, run = play_both(cases.floor(), TARGET_MS)
    assert_inside_the_bound(stock_run, run, has_target=True)
    assert run.warnings


@pytest.mark.parametrize("case", [cases.mixed_step, cases.tight_cache, cases.full_seats])
@pytest.mark.long_run
def test_it_keeps_the_bound(assert_it_keeps_the_bound, case):
    assert_it_keeps_the_bound(case())


@pytest.mark.parametrize("seed", [3, 4])
@pytest.mark.long_run
def test_a_large_model_keeps_the_bound(assert_it_keeps_the_bound, seed):
    assert_it_keeps_the_bound(cases.large_model(seed))


@pytest.mark.parametrize("seed", [27, 47, 75, 140, 2169])
@pytest.mark.long_run
@pytest.mark.slow
def test_a_random_set_up_keeps_the_bound(assert_it_keeps_the_bound, seed):
    assert_it_keeps_the_bound(jobs_for(draw_dense(seed)))


@pytest.mark.long_run
def test_clients_that_all_end_up_on_long_prompts_stay_near_the_bound(play_both):
    """Five of them. They break it on the worst TTFT, as up to 2% of set-ups may."""
    theirs, ours = (times_of(run.results) for run in play_both(jobs_for(draw_dense(76))))
    assert max(shares_of_bound(ours, theirs, fixed_clients=True).values()) <= 1.3


@pytest.mark.parametrize("profile", ["adaptive", "mixed"])
def test_hybrid_turns_stay_cached_as_under_stock(play_both, release, profile):
    # Newer releases keep a recurrent state for every chunk only when asked to.
    every_state = {"prefix_cache_retention_interval": None} if release >= (0, 29) else {}
    stock_tokens, tokens = (
        sum(turn.prompt_tokens - turn.cached_tokens for turn in named(run, "turn"))
        for run in play_both(cases.hybrid_turns(profile, **every_state))
    )
    assert tokens <= stock_tokens
    # Stock itself must hit the cache. Some releases compute about three blocks more.
    assert stock_tokens <= (16_864 if (0, 26) <= release < (0, 32) else 6 * (600 + 2176))


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("profile", ["adaptive", "mixed"])
def test_a_prompt_that_barely_fits_is_computed_once(profile, prefix_cache):
    run = play(cases.barely_fits(profile, prefix_cache).ours)
    assert not any(result.failed for result in run.results)
    assert run.recomputed_tokens == 0


@pytest.mark.long_run
def test_prompts_that_fit_pass_a_blocked_head():
    run = play(cases.blocked_head().ours)
    assert median(result.ttft_ms for result in named(run, "small")) < 1000


def test_steps_are_bounded_when_nobody_decodes():
    [turn] = named(play(cases.nobody_decoding().ours), "turn")
    assert turn.ttft_ms < 500


@pytest.mark.parametrize("launch_ms", [30, math.inf])
@pytest.mark.long_run
def test_late_output_does_not_mislead_the_timer(launch_ms):
    assert p99_itl_ms(play(with_target(cases.late_output(launch_ms).ours))) <= 1.2 * TARGET_MS
