"""Whatever fails in our code, vLLM serves every request, and says what it has switched off."""

import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from vllm._prefill.engine.live_file import LiveFile
from vllm._prefill.guard.faults import MARK
from vllm._prefill.guard.stall import Stalled
from vllm._prefill.step.step import Step

from tests.policy.on_vllm.harness import Server, adaptive
from tests.policy.on_vllm.search import scenarios
from tests.policy.on_vllm.search.referee import Referee
from tests.policy.on_vllm.search.search import Tally

from .injection import counting_lines, raising_at

POINTS_PER_SCENARIO = 10


def as_in_production(server):
    """Returns the metrics that it goes on to report, counters summed."""
    server.guard.faults.is_strict = False
    reported, take = Counter(), server.guard.take_metrics

    def take_and_keep():
        for name, value in (report := take() or {}).items():
            reported[name] = value + reported[name] * name.startswith("fallbacks/")
        return report

    server.guard.take_metrics = take_and_keep
    return reported


def fallbacks(reported):
    return {n.partition("/")[2]: v for n, v in reported.items() if n.startswith("fallbacks/")}


class OutcomeReferee(Referee):
    """Judges valid steps and the end alone, as stock keeps none of a policy's rules."""

    def judge_a_step(self, throttled):
        self.step.schedule(throttled, self.scenario.budget)
        # A live change that failed has left the earlier knobs in force.
        budget, knobs = self.scheduler.max_num_scheduled_tokens, self.scheduler.scheduler_config
        self.require(sum(self.step.tokens.values()) <= budget, "budget: exceeded")
        self.scenario = replace(self.scenario, shed_late=self.scenario.shed_late or knobs.shed_late)
        self.check_refusals()


def play(scenario, parent, watching):
    # The recorder lists its folder for each new file, so a shared one would grow ever slower.
    folder = Path(tempfile.mkdtemp(dir=parent))
    (live := folder / "live.yaml").write_text("")
    with mock.patch.object(LiveFile, "watch"):
        server = scenario.server(
            prefill_live_profile=str(live), record_trace=str(folder), stats=True
        )
    reported = as_in_production(server)
    with watching as seen:
        OutcomeReferee(scenario, server, Tally(), "stock").judge()
    server.scheduler.make_stats()
    server.scheduler.shutdown()
    return seen, reported


def test_an_exception_at_any_line_costs_no_request_and_no_block(pytestconfig, tmp_path, log):
    """`--examples N` raises at N points. Each line that a scenario runs is equally likely."""
    points = pytestconfig.getoption("--examples") or 80
    kinds, causes, lines, seed = Counter(), Counter(), set(), 0
    while causes.total() < points:
        rng = random.Random(seed := seed + 1)
        scenario = scenarios.with_live_changes(rng)
        runs, reported = play(scenario, tmp_path, counting_lines())
        assert not fallbacks(reported)
        for code, line in rng.sample(list(runs), POINTS_PER_SCENARIO):
            log.clear()
            skip = rng.randrange(runs[code, line])
            where = f"seed {seed}, {code.co_filename}:{line}, run {skip}"
            try:
                raised, reported = play(scenario, tmp_path, raising_at(code, line, skip))
            except Exception as error:
                error.add_note(where)
                raise
            assert log.text.count(MARK) == sum(fallbacks(reported).values()) == len(raised), where
            assert "secret" not in log.text
            causes.update(fallbacks(reported))
            lines.add((code, line))
            kinds.update(
                {"async" if scenario.overlapped else "sync": len(raised)},
                tier=len(raised) * bool(scenario.tier_tokens),
                hybrid=len(raised) * scenario.shape.hybrid,
                speculation=len(raised) * scenario.drafter,
            )
    print(f"{causes.total()} exceptions at {len(lines)} lines: {dict(causes)}, {dict(kinds)}")
    assert len(+kinds) == 5, kinds
    assert {"policy", "recorder", "metrics", "timing", "live_profile"} <= causes.keys()


def busy(**arguments):
    server = Server(stats=True, **arguments)
    reported = as_in_production(server)
    for number, length in enumerate((20_000, 300, 9000)):
        server.submit(str(number), length, output=5)
    return server, reported


def assert_all_served(server):
    server.run(limit=8000)
    assert [server.generated[name] for name in server.requests] == [5] * len(server.requests)
    assert server.free_blocks() == server.shape.kv_blocks - 1


def test_the_log_and_the_metrics_say_what_happened(log, mode):
    server, reported = busy(**adaptive(), **mode)
    server.step()
    server.step()
    assert reported["active/adaptive"] == 1
    assert reported["backlog_seconds"] > 0
    server.policy.planner.plan = mock.Mock(side_effect=KeyError("the prompt's text"))
    assert_all_served(server)
    assert (reported["active/adaptive"], reported["active/stock"]) == (0, 1)
    assert (reported["backlog_seconds"], fallbacks(reported)) == (0, {"policy": 1})
    [error] = [record.getMessage() for record in log.records if record.levelname == "ERROR"]
    assert all(part in error for part in ("policy=adaptive", "in begin_step", "KeyError"))
    assert "the prompt's text" not in log.text


@pytest.mark.parametrize("tokens", [0, -1, 2.5, 10**9])
def test_a_size_that_vllm_would_die_of_is_a_failure_too(tokens, monkeypatch):
    server, reported = busy(**adaptive())
    monkeypatch.setattr(Step, "first_chunk", lambda *_: tokens)
    assert_all_served(server)
    assert fallbacks(reported) == {"policy": 1}


STALLS = {
    "plans nothing": lambda policy, put: put(policy.planner, "plan", lambda *_: None),
    "turns down its own offers": lambda _, put: put(Step, "admits", lambda *_: False),
    "starves what it admitted": lambda _, put: put(Step, "running_chunk", lambda *_: 0),
    "loses its queue": lambda policy, _: [lane.clear() for lane in policy.queue.lanes],
}


def with_idle_steps_taking_time(server):
    schedule = server.schedule

    def slowly(throttled):
        batch = schedule(throttled)
        server.now += 0.01 * (not batch.tokens)
        return batch

    server.schedule = slowly


@pytest.mark.parametrize("sabotage", STALLS.values(), ids=STALLS)
def test_a_stall_ends_within_seconds(sabotage, policy, mode, monkeypatch):
    server, reported = busy(**policy, **mode)
    with_idle_steps_taking_time(server)
    sabotage(server.policy, monkeypatch.setattr)
    assert_all_served(server)
    assert sum(fallbacks(reported).values()) == 1
    assert fallbacks(reported) == {"stall": 1} or sabotage is STALLS["loses its queue"]
    assert server.now < 8


def test_a_wait_that_stock_would_share_is_no_stall(policy, mode):
    server, reported = busy(**policy, **mode)
    with_idle_steps_taking_time(server)
    pool = server.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(server.free_blocks())  # as by a transfer that has yet to end
    while server.now < 30:
        assert not server.step()
    pool.free_blocks(taken)
    assert_all_served(server)
    assert server.policy and not fallbacks(reported)


def test_in_tests_and_the_simulator_a_fallback_is_a_failure():
    server = Server(**adaptive())
    with_idle_steps_taking_time(server)
    server.submit("a", 100)
    STALLS["plans nothing"](server.policy, setattr)
    with pytest.raises(Stalled):
        server.run()


def test_vllms_own_exception_passes_untouched(policy):
    server, reported = busy(**policy)
    error = MemoryError()
    server.scheduler.kv_cache_manager.allocate_slots = mock.Mock(side_effect=error)
    with pytest.raises(MemoryError) as raised:
        server.step()
    assert raised.value is error
    assert server.policy and not fallbacks(server.guard.take_metrics() | reported)


def test_a_policy_that_cannot_be_built_leaves_stock_serving(log):
    broken = mock.patch("vllm._prefill.engine.control.Release", side_effect=AttributeError("gone"))
    with broken, pytest.raises(RuntimeError, match="failed to start"):
        Server(**adaptive())  # which the tests' engine turns into a failure
    assert MARK in log.text and "AttributeError: gone" in log.text


def test_a_new_live_profile_starts_the_policy_again(tmp_path):
    (path := tmp_path / "live.yaml").write_text("target_itl_ms: 50\n")
    with mock.patch.object(LiveFile, "watch"):
        server, reported = busy(prefill_live_profile=str(path))
    server.policy.planner.plan = None
    server.step()
    server.step()
    assert (server.policy, reported["active/stock"]) == (None, 1)
    path.write_text("target_itl_ms: 60\n")
    for _ in range(2):
        server.guard.control.live.file.poll()
    assert_all_served(server)
    assert server.policy and (reported["active/adaptive"], reported["active/stock"]) == (1, 0)


def test_held_prompts_are_served_after_a_fallback():
    scenario = replace(scenarios.with_holding(random.Random(1)), cold_wait_s=3, tier_tokens=0)
    server = scenario.server(**scenario.knobs("adaptive"), stats=True)
    reported = as_in_production(server)

    class FailsWhileHolding(OutcomeReferee):
        def judge_a_step(self, throttled):
            if reported["held_requests"]:
                server.policy.before_step = None
            super().judge_a_step(throttled)
            server.scheduler.make_stats()

    FailsWhileHolding(scenario, server, Tally(), "stock").judge()
    assert fallbacks(reported) == {"policy": 1}
