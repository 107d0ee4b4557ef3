"""Rule 6, and what the prefix cache means for long and short."""

from dataclasses import replace

import pytest

from tests.policy.on_vllm.harness import DENSE, HYBRID, Server, slots

SYSTEM_PROMPT = [1] * 6500


@pytest.mark.parametrize("shape", [DENSE, HYBRID, replace(DENSE, window=512)], ids=repr)
def test_a_cold_system_prompt_is_computed_once(shape, mode, policy):
    server = Server(shape, **policy, **mode)
    for name in "ab":
        server.submit(name, 13_000, prefix=SYSTEM_PROMPT)
    first = server.step()
    assert list(first) == ["a"]
    # Under adaptive the second is looked at only if the first leaves some of the step.
    is_full = "target_itl_ms" in policy and first["a"] == server.budget
    assert server.reasons() == {"b": "token_budget" if is_full else "shared_prefix"}
    computed = sum(sum(tokens.values()) for tokens in [first, *server.run()])
    assert computed == 2 * 13_000 - 6500 // shape.block_size * shape.block_size


def test_others_use_the_slot_while_one_waits_for_a_prefix():
    server = Server(**slots(2))
    for name in "ab":
        server.submit(name, 13_000, prefix=SYSTEM_PROMPT)
    server.submit("unrelated", 13_000)
    assert server.step() == {"a": 2048, "unrelated": 2048}


def test_short_prompts_read_a_prefix_in_the_step_that_computes_it(policy):
    server = Server(**policy)
    for name in "abc":
        server.submit(name, 200, prefix=[1] * 160)
    assert server.step() == {"a": 200, "b": 40, "c": 40}


@pytest.mark.parametrize("unreadable", ["no caching", "other salt"])
def test_nobody_waits_for_a_prefix_that_they_could_not_read(unreadable):
    server = Server(**slots(2), enable_prefix_caching=unreadable != "no caching")
    server.submit("a", 13_000, prefix=SYSTEM_PROMPT)
    salt = "tenant" if unreadable == "other salt" else None
    server.submit("b", 13_000, prefix=SYSTEM_PROMPT, cache_salt=salt)
    assert server.step() == {"a": 2048, "b": 2048}


def test_an_abort_releases_those_waiting_for_its_prefix(policy):
    server = Server(**policy)
    for name in "ab":
        server.submit(name, 13_000, prefix=SYSTEM_PROMPT)
    server.step()
    server.abort("a")
    assert server.step() == {"b": 4096}


def test_a_cached_prompt_with_a_short_tail_is_short(mode):
    server = Server(**slots(2, 1, 8192), **mode)
    history = [1] * 100_000
    server.submit("first-turn", 100_000, prefix=history)
    server.run()
    server.submit("long", 27_000)
    server.submit("also-long", 27_000)
    server.submit("next-turn", 100_200, prefix=history)
    assert server.step() == {"long": 3896, "next-turn": 200}


def test_a_prompt_becomes_short_when_its_prefix_arrives_in_the_cache():
    server = Server(**slots(2, 1, 4000))
    server.submit("first", 6600, prefix=SYSTEM_PROMPT)
    server.submit("huge", 100_000)
    server.submit("follower", 6700, prefix=SYSTEM_PROMPT)
    server.run()
    assert server.finished == ["first", "follower", "huge"]


def test_room_for_one_and_a_half_prompts_admits_one(mode):
    server = Server(replace(DENSE, max_model_len=30_000, kv_tokens=40_500), **slots(2), **mode)
    for name in "ab":
        server.submit(name, 27_000, output=10)
    assert server.step() == {"a": 4096}
    assert server.reasons() == {"b": "kv_room"}
    server.run()
    assert server.preemptions() == 0


def test_a_prefix_in_use_counts_once_toward_the_room(policy):
    server = Server(replace(DENSE, max_model_len=30_000, kv_tokens=30_000), **policy)
    history = [1] * 24_000
    server.submit("a", 24_100, output=500, prefix=history)
    while not server.generated["a"]:
        server.step()
    server.submit("b", 27_000, prefix=history)
    assert "b" in server.step()


def test_later_requests_cannot_starve_one_that_does_not_fit(mode):
    server = Server(replace(DENSE, max_model_len=30_000, kv_tokens=30_000), **slots(2), **mode)
    server.submit("resident", 5000, output=30)
    big = server.submit("big", 27_000)
    for number in range(45):
        server.submit(f"small-{number}", 2000, output=30)
        server.step()
    assert big.num_computed_tokens > 0


def test_planning_leaves_the_hit_metrics_alone(policy):
    server = Server(stats=True, **policy)
    for name in "abcd":
        server.submit(name, 13_000, prefix=SYSTEM_PROMPT)
    queries = hits = 0
    while server.scheduler.has_unfinished_requests():
        server.schedule()
        stats = server.scheduler.kv_cache_manager.prefix_cache_stats
        queries, hits = queries + stats.queries, hits + stats.hits
        server.catch_up()
    assert (queries, hits) == (4 * 13_000, 3 * 6496)


def test_a_preemption_frees_the_slot_and_keeps_the_front_place():
    server = Server(**slots(2))
    for name in "abc":
        server.submit(name, 27_000)
    server.step()
    assert server.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert server.preemptions() == 2
    assert server.step() == {"a": 2048, "b": 2048}


def test_preempting_a_passed_over_request_skips_no_other():
    shape = replace(HYBRID, block_size=64, max_model_len=1024, kv_tokens=64 * 40)
    server = Server(shape, budget=100, **slots(2), scheduling_policy="priority")
    server.submit("victim", 1000, priority=9)
    server.step()
    needy = server.submit("needy", 30, output=200, priority=0)
    server.submit("bystander", 3, output=200, priority=0)
    server.step()
    # Too little budget for a block: from here on the victim is passed over.
    server.scheduler.max_num_scheduled_tokens = 40
    while needy.num_computed_tokens < 64:
        server.step()
    pool = server.scheduler.kv_cache_manager.block_pool
    pool.get_new_blocks(server.free_blocks())
    assert server.step() == {"needy": 1, "bystander": 1}
    assert server.requests["victim"].num_preemptions == 1
