"""The adaptive policy's order and step sizes, on a modelled clock that it does not know."""

from concurrent.futures import Future
from dataclasses import replace
from unittest import mock

import pytest
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from patcher.lab.sim.effects import Effects
from tests.policy.on_vllm.harness import DENSE, HYBRID, UNHURRIED, Server, adaptive, image

ROOMY = replace(DENSE, kv_tokens=1_000_000)
# Eight decodes read two fifths of the experts, and 64 tokens nearly all.
EXPERTS = {
    "weight_read_ms": 1,
    "per_token_us": 8,
    "expert_read_ms": 20,
    "expert_read_per_token_us": 1250,
}


def chatting(target_ms=50, shape=ROOMY, **arguments):
    """A server on which somebody is always decoding."""
    server = Server(shape, 16384, 256, **adaptive(target_ms), **arguments)
    server.submit("chat", 100, output=100_000)
    server.step()
    return server


def prefill(server, name, length):
    """Runs one prompt to its end. Returns the chunk and the modelled time of each step."""
    request = server.submit(name, length)
    steps = []
    while request.num_computed_tokens < length:
        steps.append((server.step().get(name, 0), server.durations[-1]))
    return steps


def test_before_any_step_is_timed_the_whole_budget_goes_to_the_least_work(mode):
    server = Server(DENSE, 16384, **adaptive(), **mode)
    for name, length in [("long", 60_000), ("medium", 20_000), ("short", 500)]:
        server.submit(name, length)
    assert list(server.step().items()) == [("short", 500), ("medium", 15_884)]


def test_work_is_counted_after_the_prefix_cache():
    server = Server(DENSE, 4096, **UNHURRIED)
    history = [1] * 50_000
    server.submit("first-turn", 50_000, prefix=history)
    server.run()
    server.submit("cold", 9000)
    server.submit("next-turn", 50_200, prefix=history)
    assert list(server.step()) == ["next-turn", "cold"]


def test_a_long_prefill_yields_to_a_shorter_one_and_keeps_its_kv(mode):
    server = Server(DENSE, 4096, **UNHURRIED, **mode)
    long = server.submit("long", 60_000)
    server.step()
    server.submit("shorter", 9000)
    assert server.step() == {"shorter": 4096}
    assert server.reasons() == {"long": "token_budget"}
    assert (long.num_computed_tokens, long.num_preemptions) == (4096, 0)


def test_explicit_priorities_win():
    server = Server(DENSE, 4096, **UNHURRIED, scheduling_policy="priority")
    server.submit("short", 100, priority=1)
    server.submit("urgent", 60_000, priority=0)
    assert server.step() == {"urgent": 4096}


def test_a_prefix_that_an_urgent_request_waits_for_is_urgent_too():
    server = Server(DENSE, 4096, **UNHURRIED, scheduling_policy="priority")
    server.submit("background", 60_000, prefix=[1] * 8000, priority=9)
    server.step()
    server.submit("ordinary", 60_000, priority=5)
    server.submit("urgent", 8100, prefix=[1] * 8000, priority=0)
    assert server.step() == {"background": 4096}
    assert server.step() == {"urgent": 100, "ordinary": 3996}


@pytest.mark.parametrize(("rival_length", "load"), [(4000, 0.95), (500, 0.95), (500, 3)])
def test_no_flood_starves_a_long_prompt(rival_length, load):
    """Alone it takes 0.7 s. In an overload, its patience grows with the backlog only so far."""
    server = Server(ROOMY, 4000, **adaptive())
    server.submit("long", 20_000)
    gap_s = rival_length * server.cost.per_token_us / 1e6 / load
    while "long" not in server.finished:
        while (len(server.requests) - 1) * gap_s <= server.now:
            server.submit(f"rival-{len(server.requests)}", rival_length)
        server.step()
        assert server.now < (3 if load < 1 else 9) * 0.7 + 2
    assert server.finished.index("long") > 0


@pytest.mark.parametrize(("slowdown", "target_ms"), [(1 / 3, 50), (1, 50), (3, 100)])
def test_steps_keep_to_the_target_and_chunks_shrink_with_depth(slowdown, target_ms, mode):
    server = chatting(target_ms, **mode)
    server.cost = server.cost.scaled(slowdown)
    steps = prefill(server, "long", 120_000)[12:-1]
    assert all(0.9 < 1000 * seconds / target_ms <= 1.1 for _, seconds in steps)
    assert steps[-1][0] < steps[0][0] / 2


def test_a_target_that_would_cost_too_much_throughput_gives_way_and_says_so(log, mode):
    server = chatting(**mode)
    server.cost = replace(server.cost, step_overhead_ms=15)
    for number in range(8):
        server.submit(str(number), 40_000)
    while len(server.finished) < 8:
        server.step()
    large_steps = (server.cost.step_seconds([8000, 1], [n * 8000, 100]) for n in range(5))
    assert sum(server.durations) < 1.3 * 8 * sum(large_steps)
    assert "over the target of 50 ms, because" in log.text
    report = server.policy.take_metrics()
    assert report.get("grown_steps/throughput", 0) + report.get("grown_steps/wait", 0) >= 20


@pytest.mark.parametrize("overhead_ms", [1.5, 8])
def test_with_nobody_decoding_short_steps_cost_at_most_two_percent(overhead_ms, mode):
    server = Server(ROOMY, 16384, **adaptive(), **mode)
    server.cost = replace(server.cost, step_overhead_ms=overhead_ms)
    prefill(server, "warm-up", 60_000)
    steps = prefill(server, "long", 7 * 16384)
    whole = [server.cost.step_seconds([16384], [start]) for start in range(0, 7 * 16384, 16384)]
    assert sum(seconds for _, seconds in steps) <= 1.02 * sum(whole) + overhead_ms / 1000
    assert max(seconds for _, seconds in steps) <= 70 * overhead_ms / 1000 < max(whole)


@pytest.mark.parametrize(
    ("cost", "least", "most"),
    [({}, 150, 520), (EXPERTS, 1000, 8192)],
    ids=["dense: near the knee", "MoE: far beyond reading every expert"],
)
def test_with_no_target_the_size_follows_the_models_curve(cost, least, most, mode):
    server = chatting(None, **mode)
    server.cost = replace(server.cost, **cost)
    for number in range(7):
        server.submit(f"chat {number}", 500, output=100_000)
    prefill(server, "warm-up", 60_000)
    sizes = sorted(tokens for tokens, _ in prefill(server, "long", 20_000))
    assert least <= sizes[len(sizes) // 2] <= most


def test_a_cost_for_each_chunk_is_learned(mode):
    server = chatting(**mode)
    server.clock.effects = Effects(per_chunk_ms=3)
    for number in range(600):
        server.submit(str(number), 100 + 100 * (number % 5))
        if number % 4 == 0:
            server.step()
    for _ in range(20):
        server.step()
    assert all(seconds <= 0.055 for seconds in server.durations[-60:])
    assert max(server.durations[-60:]) > 0.045


def test_an_image_encoders_time_is_learned_and_left_room_for(mode):
    server = chatting(**mode)
    server.give_encoder(16384)
    server.clock.effects = Effects(per_image_token_us=40)
    for number in range(12):
        photo = image(str(number), 300 + 170 * number, 700)
        request = server.submit(str(number), 5000, mm_features=[photo])
        while request.num_computed_tokens < 5000:
            server.step()
    assert 0.045 < max(server.durations[-30:]) <= 0.055


def test_throttled_steps_hold_every_prompt_back_and_change_no_order():
    server = chatting()
    prefill(server, "warm-up", 20_000)
    long = server.submit("long", 100_000)
    server.step()
    server.submit("waiting", 100_000)
    computed = long.num_computed_tokens
    server.scheduler.prefill_capacity_bound = False
    for _ in range(10):
        assert server.step(throttle=True) == {"chat": 1}
    assert long.num_computed_tokens == computed
    server.submit("medium", 20_000)
    assert "medium" in server.step()


@pytest.mark.parametrize("device", ["hpu", "tpu"])
def test_where_a_pause_loses_prompt_logprobs_such_a_prefill_never_sits_out(device):
    def on_device(config):
        config.device_config.device_type = device

    server = Server(DENSE, 4096, **UNHURRIED, adjust=on_device)
    server.submit("scored", 60_000, sampling_params=SamplingParams(prompt_logprobs=1))
    server.step()
    server.submit("shorter", 9000)
    assert server.step() == {"scored": 1, "shorter": 4095}


def test_a_waiting_prompt_is_held_by_the_time_target():
    server = chatting()
    prefill(server, "warm-up", 20_000)
    for name in "ab":
        server.submit(name, 20_000)
    server.step()
    assert server.reasons() == {"b": "time_target"}


@pytest.mark.parametrize("after_steps", [0, 1, 30])
def test_a_compile_pause_does_not_shrink_later_steps(after_steps, mode):
    server = chatting(**mode)
    server.submit("long", 100_000)
    for _ in range(after_steps):
        server.step()
    usual, server.cost = server.cost, server.cost.scaled(400)
    server.step()
    server.cost = usual
    for _ in range(30):
        server.step()
    assert all(0.045 < seconds <= 0.055 for seconds in server.durations[-10:])


def test_an_idle_gap_is_not_taken_for_a_slow_step(mode):
    server = Server(ROOMY, 16384, **adaptive(), **mode)
    for number in range(5):
        server.submit(str(number), 3000, output=5)
        server.run()
        server.now += 600
    totals = server.policy.planner.counters()
    assert 0 < totals["actual_step_seconds"] <= sum(server.durations) + 1e-6


def test_the_model_follows_a_machine_that_slows_down(mode):
    server = chatting(**mode)
    prefill(server, "before", 60_000)
    server.cost = server.cost.scaled(1.5)
    assert all(seconds <= 0.056 for _, seconds in prefill(server, "after", 60_000)[8:])


def test_prefills_advance_when_decodes_miss_the_target_and_the_log_says_so_once(log, mode):
    server = chatting(target_ms=2, **mode)
    for name in "abcd":
        assert all(tokens for tokens, _ in prefill(server, name, 60_000))
    assert log.text.count("over the target of 2 ms, because the cheapest step") == 1


def test_a_hybrid_prefill_takes_one_block_even_if_that_misses_the_target(mode):
    server = chatting(target_ms=10, shape=HYBRID, **mode)
    prefill(server, "warm-up", 10 * 1072)
    assert [tokens for tokens, _ in prefill(server, "long", 10 * 1072)] == [1072] * 10


def test_an_image_runs_whole_even_if_that_misses_the_target(mode):
    server = chatting(target_ms=10, disable_chunked_mm_input=True, **mode)
    server.give_encoder(4096)
    request = server.submit("photo", 3200, mm_features=[image("cat", 100, 3000)])
    for _ in range(20):
        server.step()
        assert not 100 < request.num_computed_tokens < 3100
    assert "photo" in server.finished


def test_requests_that_vllm_holds_back_take_none_of_the_step():
    server = Server(DENSE, 4096, **UNHURRIED, enable_lora=True, max_loras=1)
    server.submit("a", 27_000, lora_request=LoRARequest("first", 1, "/none"))
    server.step()
    server.submit("other", 100, lora_request=LoRARequest("second", 2, "/none"))
    parameters = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+"))
    compiled = Future()
    server.submit(
        "json", 100, sampling_params=parameters
    ).structured_output_request.grammar = compiled
    assert server.step() == {"a": 4096}
    assert server.reasons() == {"other": "lora_limit", "json": "not_ready"}
    compiled.set_result(mock.Mock())
    assert server.schedule().tokens == {"a": 3996, "json": 100}


def test_a_pooling_prompt_of_the_model_length_finishes(mode):
    shape = replace(DENSE, max_model_len=2048)
    server = Server(shape, 1024, **adaptive(), runner="pooling", convert="embed", **mode)
    for name in "ab":
        server.submit(name, 2048, sampling_params=None, pooling_params=PoolingParams(task="embed"))
    assert [step for step in server.run(limit=20) if step] == [{"a": 1024}] * 2 + [{"b": 1024}] * 2


def test_metrics_report_gains_since_the_last_report():
    server = chatting()
    for name in "ab":
        server.submit(name, 20_000)
    policy = server.policy
    policy.take_metrics()
    server.step()
    report = policy.take_metrics()
    assert (report["slots_in_use"], report["time_target"], report["timed_steps"]) == (1, 1, 1)
    assert report["actual_step_seconds"] == pytest.approx(server.durations[-1])
    assert "time_target" not in policy.take_metrics()
