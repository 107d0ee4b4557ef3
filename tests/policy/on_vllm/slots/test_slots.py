"""Rules 1 to 4: who gets a slot, and how the budget is split."""

from pathlib import Path

import pytest

from tests.policy.on_vllm.harness import Server, adaptive, slots


def test_a_wave_of_long_prompts_gets_two_equal_chunks(mode):
    server = Server(**slots(2, 2, 24576), **mode)
    for name in "abcdef":
        server.submit(name, 27_000, output=20)
    left = dict.fromkeys("abcdef", 27_000)
    even_steps = 0
    for tokens in server.run():
        chunks = {name: count for name, count in tokens.items() if name in left}
        if len(left) >= 2 and all(count < left[name] for name, count in chunks.items()):
            first, second = chunks.values()
            assert abs(first - second) <= 1
            assert sum(tokens.values()) == 4096
            even_steps += 1
        left = {name: rest for name, was in left.items() if (rest := was - chunks.get(name, 0))}
    assert even_steps >= 30
    assert set(server.generated.values()) == {20}


def test_a_short_prompt_passes_the_second_long_one(mode):
    server = Server(**slots(2, 1, 24576), **mode)
    server.submit("long-1", 27_000)
    server.submit("long-2", 27_000)
    server.submit("short", 300)
    assert server.step() == {"long-1": 3796, "short": 300}
    assert server.reasons() == {"long-2": "long_slots"}


def test_a_long_prompt_that_was_passed_over_keeps_its_place(mode):
    server = Server(**slots(2, 1, 1000), **mode)
    for name, length in [("a", 9000), ("b", 9000), ("short", 100), ("c", 9000)]:
        server.submit(name, length)
    server.run()
    assert server.finished == ["short", "a", "b", "c"]


def test_a_finishing_prompt_passes_its_slot_on_in_the_same_step(mode):
    server = Server(**slots(2), **mode)
    server.submit("long", 27_000)
    for name in "abcdef":
        server.submit(name, 500)
    assert server.step() == {"long": 2048, "a": 500, "b": 500, "c": 500, "d": 500, "e": 48}
    assert server.reasons() == {"f": "slots"}


def test_the_threshold_never_caps_a_chunk():
    server = Server(**slots(2, 1, 256))
    server.submit("long", 27_000)
    server.submit("other", 27_000)
    assert server.step() == {"long": 4096}
    assert server.scheduler.scheduler_config.long_prefill_token_threshold == 0


def test_a_threshold_of_zero_means_four_percent_of_the_model_length():
    server = Server(**slots(3, 1, 0))
    for name, length in [("long", 9000), ("just-long", 5243), ("just-short", 5242)]:
        server.submit(name, length)
    assert list(server.step()) == ["long", "just-short"]


def test_the_class_holds_until_the_prefill_ends():
    server = Server(**slots(2, 1, 8000))
    server.submit("a", 9000)
    server.submit("b", 9000)
    assert [server.step(), server.step()] == [{"a": 4096}, {"a": 4096}]
    assert server.step() == {"a": 808, "b": 3288}


def test_a_decode_behind_a_prefill_gets_its_token(mode):
    server = Server(**slots(2), **mode)
    server.submit("long", 27_000)
    server.submit("chat", 100, output=50)
    server.step()
    assert [request.request_id for request in server.scheduler.running] == ["long", "chat"]
    assert [server.step() for _ in range(3)] == [{"long": 4095, "chat": 1}] * 3


def test_slots_go_in_priority_order(mode):
    server = Server(**slots(2), scheduling_policy="priority", **mode)
    for name, priority in [("low", 5), ("top", 0), ("last", 9), ("mid", 1)]:
        server.submit(name, 9000, priority=priority)
    assert server.step() == {"top": 2048, "mid": 2048}


def test_no_share_is_kept_for_a_request_that_has_no_seat(mode):
    server = Server(seqs=1, **slots(2), **mode)
    server.submit("a", 9000)
    server.submit("b", 9000)
    assert server.step() == {"a": 4096}
    assert server.reasons() == {"b": "sequence_count"}


def test_an_abort_frees_the_slot(mode):
    server = Server(**slots(2), **mode)
    for name in "abcd":
        server.submit(name, 27_000)
    server.step()
    server.abort("a")
    server.abort("c")
    assert server.step() == {"b": 2048, "d": 2048}


def test_a_throttled_step_serves_decodes_alone_and_loses_no_slot():
    server = Server(**slots(2))
    server.submit("chat", 10, output=50)
    server.submit("a", 27_000)
    server.step()
    server.submit("b", 27_000)
    assert server.step(throttle=True) == {"chat": 1}
    assert server.step() == {"chat": 1, "a": 2048, "b": 2047}


def test_counters_add_up_the_reasons_of_each_step():
    server = Server(**slots(2, 1, 1000))
    for name in "abc":
        server.submit(name, 27_000)
    server.step()
    server.step()
    assert +server.policy.stats.passed_over == {"long_slots": 4}


@pytest.mark.parametrize(
    ("row", "knobs"),
    [
        ("Stock", {}),
        ("Stock, T = 1,024", {"long_prefill_token_threshold": 1024}),
        ("P = 2, L = 2", slots(2)),
        ("P = 2, L = 1, T = 24,576", slots(2, 1, 24576)),
        ("`adaptive`", adaptive()),
    ],
)
def test_the_worked_example_in_the_docs(row, knobs):
    server = Server(**knobs)
    for name, length in [("A", 27_000), ("B", 27_000), ("C", 300)]:
        server.submit(name, length)
    tokens = server.step()
    cells = " | ".join(f"{tokens.get(name, 0):,}" for name in "ABC")
    assert (
        f"| {row} | {cells} |" in (Path(__file__).parents[4] / "docs/configuration.md").read_text()
    )
