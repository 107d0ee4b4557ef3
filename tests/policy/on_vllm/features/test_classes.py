"""Targets per request, flex work, priorities and shedding."""

import math
from dataclasses import replace
from unittest import mock

import msgspec
import pytest
from vllm._prefill.verdict import retry_after_s
from vllm.v1.core.sched.interface import PauseState

from tests.policy.on_vllm.adaptive.test_adaptive import ROOMY, chatting, prefill
from tests.policy.on_vllm.harness import DENSE, UNHURRIED, Server, adaptive

FLEX = {"extra_args": {"service_tier": "flex"}}


def asking(**targets):
    return {"extra_args": targets}


def until(server, condition, seconds=60):
    deadline = server.now + seconds
    while not condition():
        assert server.now < deadline
        server.step()


def typical_step_ms(server):
    seconds = sorted(seconds for _, seconds in prefill(server, f"p{len(server.requests)}", 40_000))
    return 1000 * seconds[len(seconds) // 2]


@pytest.mark.parametrize(
    ("asked", "floor", "expected"), [(25, 20, 25), (5, 20, 20), (25, None, 50), (90, None, 50)]
)
def test_the_tightest_target_among_the_decodes_sizes_the_step(asked, floor, expected, mode):
    server = chatting(min_target_itl_ms=floor, **mode)
    server.submit("asking", 100, output=100_000, **asking(target_itl_ms=asked))
    assert typical_step_ms(server) == pytest.approx(0.98 * expected, rel=0.03)


@pytest.mark.parametrize("junk", ["25", -1, 0, math.nan, math.inf, True, [25]])
def test_a_target_that_no_route_validated_is_ignored(junk):
    server = Server(ROOMY, 16384, **adaptive(), min_target_itl_ms=10)
    server.submit("asking", 100, output=100_000, **asking(target_itl_ms=junk, target_ttft_ms=junk))
    assert typical_step_ms(server) == pytest.approx(49, rel=0.03)


def test_a_tighter_ttft_target_goes_first():
    server = Server(DENSE, 4096, **UNHURRIED, target_ttft_ms=5000, min_target_ttft_ms=100)
    server.submit("short", 1000)
    server.submit("urgent", 8000, **asking(target_ttft_ms=1000))
    assert server.step() == {"urgent": 4096}


def test_a_target_that_cannot_be_met_gains_a_prompt_nothing():
    server = chatting(target_ttft_ms=5000, min_target_ttft_ms=100)
    prefill(server, "warm-up", 20_000)
    server.submit("hopeless", 30_000, **asking(target_ttft_ms=100))
    server.submit("savable", 3000)
    assert list(server.step()) == ["chat", "savable"]
    until(server, lambda: "hopeless" in server.finished)


@pytest.mark.parametrize(("sequences", "steps_before"), [(4, 0), (1, 1)], ids=["pause", "preempt"])
def test_in_a_drain_flex_work_yields_to_nobody_who_waits(sequences, steps_before, mode):
    server = Server(ROOMY, 16384, sequences, **adaptive(), **mode)
    flex = server.submit("flex", 100, output=30, **FLEX)
    until(server, lambda: server.generated["flex"])
    server.submit("kept out", 1000)
    for _ in range(steps_before):
        server.step()
    server.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    for _ in range(40):
        server.step()
    assert (server.finished, flex.num_preemptions) == (["flex"], 0)


def test_a_priority_that_lacks_kv_room_does_not_keep_taking_a_sequence(mode):
    shape = replace(DENSE, max_model_len=30_000, kv_tokens=30_000)
    server = Server(shape, 16384, 2, **UNHURRIED, scheduling_policy="priority", **mode)
    server.submit("resident", 16_000, output=200)
    lower = server.submit("lower", 100, output=200, priority=2)
    server.step()
    server.submit("too large", 20_000, priority=1)
    for _ in range(40):
        server.step()
    assert lower.num_preemptions <= 1
    server.submit("fits", 1000, priority=1)
    until(server, lambda: "fits" in server.finished)
    assert not lower.is_finished()


@pytest.mark.parametrize(
    "lengths", [{"flex": 100, "too large": 20_000}, {"flex": 13_000}], ids=["passing", "filling"]
)
def test_flex_work_does_not_start_only_to_be_preempted(lengths, mode):
    shape = replace(DENSE, max_model_len=30_000, kv_tokens=30_000)
    server = Server(shape, 16384, **UNHURRIED, **mode)
    server.submit("resident", 16_000, output=30)
    server.step()
    for name, length in lengths.items():
        server.submit(name, length, output=100, **FLEX if name == "flex" else {})
    assert not any("flex" in server.step() for _ in range(20))
    server.run()
    assert (server.generated["flex"], server.preemptions()) == (100, 0)


def test_where_blocks_are_few_flex_work_leaves_one_for_each_request():
    server = Server(replace(DENSE, max_model_len=1024, kv_tokens=1024), **UNHURRIED)
    for number in range(16):
        server.submit(str(number), 33, output=14)
    server.step()
    server.submit("flex", 40, output=20, **FLEX)
    server.run()
    assert (server.generated["flex"], server.preemptions()) == (20, 0)


def test_flex_work_is_urgent_only_while_another_waits_for_its_prefix():
    server = Server(DENSE, 4096, **UNHURRIED)
    server.submit("flex", 40_000, prefix=[1] * 40_000, **FLEX)
    server.step()
    server.submit("waiter", 30_100, prefix=[1] * 30_000)
    server.submit("other", 60_000)
    assert list(server.step()) == ["flex"]
    server.abort("waiter")
    assert list(server.step()) == ["other"]


def test_flex_work_waits_for_other_prompts_and_its_decodes_pause_for_them(mode):
    server = Server(ROOMY, 16384, **adaptive(), **mode)
    server.submit("decoding", 100, output=100, **FLEX)
    until(server, lambda: server.generated["decoding"])
    server.submit("small", 100, **FLEX)
    server.submit("other", 30_000)
    assert list(server.step()) == ["other"]
    assert server.reasons() == {"small": "flex"}
    server.run()
    assert server.generated["decoding"] == 100


@pytest.mark.long_run
def test_flex_work_fills_a_step_to_the_target_and_never_beyond(mode):
    server = chatting(**mode)
    prefill(server, "warm-up", 40_000)
    steps = len(server.durations)
    for number in range(200):
        server.submit(
            str(number), 4000, output=3000, extra_args=FLEX["extra_args"] | {"target_itl_ms": 1}
        )
    for _ in range(700):
        assert "chat" in server.step()
    assert sorted(server.durations[steps:])[350] > 0.045
    assert max(server.durations[steps:]) <= 0.051


@pytest.mark.parametrize(
    ("limit", "length", "preempted"),
    [({"seqs": 4}, 1000, 1), ({"shape": replace(DENSE, kv_tokens=132_000)}, 90_000, 3)],
)
def test_flex_work_gives_back_its_sequence_and_its_kv_room(limit, length, preempted, mode):
    server = Server(**{"budget": 16384} | limit, **adaptive(), **mode)
    for number in range(4):
        server.submit(str(number), 25_000, output=400, **FLEX)
    until(server, lambda: len(server.generated) == 4)
    other = server.submit("other", length)
    until(server, lambda: other.num_computed_tokens, seconds=0.2)
    assert server.preemptions() == preempted
    server.run(limit=5000)
    assert [server.generated[str(number)] for number in range(4)] == [400] * 4


def test_a_higher_priority_takes_a_sequence(mode):
    server = Server(DENSE, 16384, 8, **adaptive(), scheduling_policy="priority", **mode)
    for number in range(8):
        server.submit(str(number), 500, output=2000, priority=10)
    until(server, lambda: len(server.generated) == 8)
    server.submit("urgent", 500, priority=0)
    until(server, lambda: "urgent" in server.finished, seconds=1)
    assert server.preemptions() == 1


def test_a_higher_priority_is_not_slowed_for_a_lower_ones_target():
    server = Server(ROOMY, 16384, **adaptive(20), scheduling_policy="priority")
    server.submit("low", 100, output=100_000, priority=10)
    server.step()
    assert typical_step_ms(server) > 50


def shedding(**arguments):
    server = chatting(target_ttft_ms=1000, shed_late=True, **arguments)
    prefill(server, "warm-up", 20_000)
    return server


def retry_after(request):
    return retry_after_s(request.stop_reason)


def test_what_cannot_meet_its_target_is_refused_and_what_is_accepted_meets_it(mode):
    server = shedding(**mode)
    start = server.now
    requests = [server.submit(str(number), 6000) for number in range(10)]
    accepted = [r.request_id for r in requests if retry_after(r) is None]
    assert accepted == ["0", "1", "2"]
    assert 0.5 < retry_after(requests[-1]) < 1
    until(server, lambda: all(server.generated[name] for name in accepted))
    assert server.now - start <= 1
    assert server.guard.take_metrics()["refusals/default"] == 7


def test_the_prediction_counts_the_cache_and_the_work_already_done():
    server = shedding()
    history = [1] * 60_000
    assert retry_after(server.submit("cold", 60_000, prefix=history)) == math.inf
    server.submit("patient", 60_000, prefix=history, **asking(target_ttft_ms=60_000))
    until(server, lambda: "patient" in server.finished)
    assert retry_after(server.submit("cached", 61_000, prefix=history)) is None
    until(server, lambda: "cached" in server.finished)
    first = server.submit("first", 16_000)
    assert retry_after(first) is None
    assert retry_after(server.submit("too early", 12_000))
    until(server, lambda: first.num_computed_tokens > 14_000)
    assert retry_after(server.submit("second", 12_000)) is None


def test_flex_is_refused_first():
    server = shedding()
    assert retry_after(server.submit("early", 100, **FLEX)) is None
    for name in "abc":
        server.submit(name, 6000)
    assert retry_after(server.submit("late", 100, **FLEX))
    assert retry_after(server.submit("other", 100)) is None


def test_nothing_is_refused_without_the_setting():
    server = chatting(target_ttft_ms=1000)
    prefill(server, "warm-up", 20_000)
    assert not any(retry_after(server.submit(str(number), 60_000)) for number in range(5))


def test_a_client_that_gives_up_after_its_target_has_missed_it():
    server = Server(ROOMY, 16384, 1, **adaptive(None), target_ttft_ms=1000)
    server.submit("has the seat", 100, output=1000)
    for name in ("leaves early", "leaves late"):
        server.submit(name, 5000)
    for name, at_s in (("leaves early", 0.5), ("leaves late", 1.5)):
        until(server, lambda at_s=at_s: server.now > at_s)
        server.abort(name)
    server.step()
    assert server.guard.take_metrics()["targets/default/ttft/missed"] == 1


def test_when_flex_work_has_ended_no_step_looks_for_it():
    server = chatting(None)
    server.submit("flex", 100, output=3, **FLEX)
    until(server, lambda: "flex" in server.finished)
    server.step()
    with mock.patch("vllm._prefill.features.classes.Classes._decoding_groups") as looks:
        prefill(server, "long", 5000)
    assert not looks.called


def test_with_no_target_of_the_servers_a_request_can_only_shorten_steps():
    server = chatting(None)
    server.submit("second", 100, output=100_000)
    prefill(server, "warm-up", 60_000)
    usual_ms = typical_step_ms(server)
    server.submit("loose", 100, output=100_000, **asking(target_itl_ms=10_000))
    assert typical_step_ms(server) < 1.1 * usual_ms
    server.submit("tight", 100, output=100_000, **asking(target_itl_ms=12))
    assert typical_step_ms(server) < 12 < usual_ms


def test_with_no_other_target_steps_grow_to_meet_the_first_tokens():
    server = chatting(None, target_ttft_ms=1060)
    prefill(server, "warm-up", 60_000)
    hurried_s = sum(seconds for _, seconds in prefill(server, "long", 25_000))
    unhurried = chatting(None)
    prefill(unhurried, "warm-up", 60_000)
    assert hurried_s < 1.06 < sum(seconds for _, seconds in prefill(unhurried, "long", 25_000))


def test_targets_met_and_missed_are_counted_by_class():
    server = Server(ROOMY, 16384, **adaptive(), target_ttft_ms=1000, min_target_itl_ms=1)
    server.submit("quick", 100, output=5, **asking(target_itl_ms=1))
    server.submit("slow", 60_000, output=5)
    server.submit("flex", 100, output=5, extra_args={"service_tier": "flex", "target_ttft_ms": 1e6})
    server.run()
    server.step()
    report = server.guard.take_metrics()
    assert {name: n for name, n in report.items() if name.startswith("targets/")} == {
        "targets/default/ttft/met": 1,
        "targets/default/ttft/missed": 1,
        "targets/default/itl/met": 1,
        "targets/default/itl/missed": 1,
        "targets/flex/ttft/met": 1,
    }
    lengths = [name.split("/")[1] for name in report if name.startswith("ttft_seconds/")]
    assert lengths == ["512", "inf", "512"]
    # As it crosses to the API server.
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=dict[str, float]) == report
    assert (report["active/adaptive"], report["setting/target_ttft_ms"]) == (1, 1000)
