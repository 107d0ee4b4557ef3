"""Tenants share the machine: the order of prompts, the sequences and the KV cache."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.policy.on_vllm.adaptive.test_adaptive import ROOMY
from tests.policy.on_vllm.harness import DENSE, Server, adaptive
from tests.policy.on_vllm.search import scenarios
from tests.policy.on_vllm.search.playback import Playback
from tests.policy.on_vllm.search.referee import memory_of
from tests.policy.on_vllm.search.search import search

from .test_classes import until

TENANTS = adaptive(None) | {"tenant_header": "x-tenant"}


def send(server, tenant, length, output=1, count=1, priority=0, **asked):
    fields = {"extra_args": {"tenant": tenant, **asked}, "priority": priority}
    names = (f"{tenant}.{len(server.requests)}" for _ in range(count))
    return [server.submit(name, length, output, **fields) for name in names][-1]


def warm(shape=ROOMY, seqs=64, **arguments):
    server = Server(shape, 8192, seqs, **TENANTS | arguments)
    for length in (300, 1000, 3000, 9000, 500):
        send(server, "warm-up", length, 20)
        server.run()
    return server


def ttft_s(server, request):
    start = server.now
    until(server, lambda: request.num_output_tokens)
    return server.now - start


def tokens_by_tenant(server, seconds):
    tokens, end = Counter(), server.now + seconds
    while server.now < end:
        assert server.scheduler.has_unfinished_requests()
        for name, count in server.step().items():
            tokens[name.partition(".")[0]] += count
    return tokens


@pytest.mark.parametrize(
    ("length", "output", "count"),
    [(500, 20, 400), (40_000, 20, 8), (100, 5000, 100)],
    ids=["short requests", "documents", "answers that hold every sequence"],
)
def test_a_flood_does_not_stall_another_tenant(length, output, count, mode):
    server = warm(**mode)
    send(server, "flood", length, output, count)
    tokens_by_tenant(server, 1)
    assert ttft_s(server, send(server, "chat", 2000)) < 0.4


def test_without_the_header_a_named_tenant_waits_like_any_request():
    server = warm(tenant_header=None)
    send(server, "flood", 500, 20, 400)
    assert ttft_s(server, send(server, "chat", 2000)) > 3


def test_a_tenant_gives_up_kv_room_beyond_its_share():
    server = warm(replace(DENSE, kv_tokens=42_000, max_model_len=16_384))
    send(server, "flood", 4000, 2000, 10)
    tokens_by_tenant(server, 2)
    assert ttft_s(server, send(server, "chat", 8000)) < 1
    assert 0 < server.preemptions() <= 3


def test_nobody_is_preempted_for_a_tenant_that_would_then_hold_more():
    server = warm(seqs=3)
    send(server, "a", 100, 300, 2)
    send(server, "b", 100, 300)
    tokens_by_tenant(server, 0.2)
    send(server, "b", 100, 300)
    server.run()
    assert server.preemptions() == 0


@pytest.mark.parametrize(("weights", "share"), [(None, 0.5), ("a=3", 0.75), ("b=4", 0.2)])
def test_backlogs_are_served_by_weight(weights, share, mode):
    server = warm(tenant_weights=weights, **mode)
    send(server, "a", 400, count=500)
    send(server, "b", 1500, count=140)
    tokens = tokens_by_tenant(server, 6)
    assert tokens["a"] / tokens.total() == pytest.approx(share, rel=0.1)


@pytest.mark.long_run
def test_documents_lose_nothing_by_waiting_for_their_turn():
    server = warm(tenant_weights="long=1,short=1")
    send(server, "long", 60_000, count=10)
    send(server, "short", 4000, count=350)
    tokens_by_tenant(server, 60)
    work_s = server.policy.take_metrics()
    lag_s = work_s["tenant_work_seconds/short"] - work_s["tenant_work_seconds/long"]
    assert 0 < lag_s < 2.1 * server.cost.alone_seconds(60_000)


@pytest.mark.parametrize("tenants", [12, pytest.param(40, id="so many that they are overdue")])
def test_a_prefix_is_read_before_other_tenants_evict_it(tenants):
    server = warm(replace(DENSE, kv_tokens=30_000, max_model_len=16_384))
    for number in range(5 * tenants):
        tenant = number % tenants
        fields = {"prefix": [tenant] * 8000, "extra_args": {"tenant": str(tenant)}}
        server.submit(str(number), 8200, 3, **fields)
    assert sum(sum(step.values()) for step in server.run()) < 1.05 * tenants * (8000 + 5 * 203)


def test_an_overdue_tenant_cannot_stay_first_by_sharing_a_prefix():
    server = warm(tenant_weights="a=0.001")
    send(server, "b", 1000, count=1500)
    for number in range(200):
        server.submit(f"a.{number}", 8000, prefix=[7] * 5000, extra_args={"tenant": "a"})
    tokens = tokens_by_tenant(server, 12)
    assert 8000 < tokens["a"] < 0.3 * tokens.total()


def test_a_new_weight_frees_a_tenant_at_once():
    server = warm(tenant_weights="b=0.001")
    send(server, "a", 1000, count=150)
    send(server, "b", 1000, count=100)
    assert tokens_by_tenant(server, 1)["b"] == 0
    server.policy.reconfigure(replace(server.policy.planner.config, tenant_weights={}))
    tokens = tokens_by_tenant(server, 3)
    assert tokens["b"] / tokens.total() == pytest.approx(0.5, rel=0.1)


def test_decodes_count_and_cache_hits_do_not():
    server = warm(tenant_weights="reader=1,talker=1")
    for number in range(10):
        fields = {"prefix": [7] * 9900, "extra_args": {"tenant": "reader"}}
        server.submit(f"reader.{number}", 10_000, **fields)
    send(server, "talker", 100, 200, 50)
    send(server, "secret-key", 10_000)
    server.policy.take_metrics()
    server.run()
    metrics = server.policy.take_metrics()
    work_s = {k.partition("/")[2]: s for k, s in metrics.items() if k.startswith("tenant_work")}
    assert work_s.keys() == {"reader", "talker", "*"}
    assert work_s["reader"] == pytest.approx(1.1 * work_s["*"], rel=0.1)
    assert work_s["talker"] > work_s["*"]


@pytest.mark.parametrize(("is_decoding", "owed_s"), [(False, 0), (True, 1)])
def test_idle_time_earns_no_credit_and_light_use_a_second(is_decoding, owed_s):
    server = warm()
    send(server, "a", 1000, count=300)
    send(server, "b", 100, 100_000 if is_decoding else 1)
    per_second = tokens_by_tenant(server, 4)["a"] / 4
    send(server, "b", 1000, count=100)
    tokens = tokens_by_tenant(server, 3)
    assert (tokens["b"] - tokens["a"]) / per_second == pytest.approx(owed_s, abs=0.3)


def test_having_had_the_machine_alone_is_no_debt():
    server = warm()
    send(server, "a", 2000, 3000, 30)
    tokens_by_tenant(server, 6)
    send(server, "b", 1000, count=200)
    assert ttft_s(server, send(server, "a", 1000)) < 0.5


def test_a_tighter_target_buys_no_larger_share():
    server = warm(target_ttft_ms=5000, min_target_ttft_ms=100, min_target_itl_ms=10)
    send(server, "pushy", 1000, 5, 200, target_ttft_ms=200, target_itl_ms=15)
    send(server, "plain", 1000, 5, 200)
    tokens = tokens_by_tenant(server, 5)
    assert tokens["pushy"] / tokens.total() == pytest.approx(0.5, rel=0.1)


def test_a_stream_of_new_tenants_starves_nobody():
    server = warm()
    document = send(server, "reader", 10_000)
    while not document.num_output_tokens:
        assert server.scheduler.current_step < 400
        for _ in range(10 - server.scheduler.get_request_counts()[1]):
            send(server, f"visitor {len(server.requests)}", 1000)
        server.step()


def test_no_prompt_is_started_and_left_waiting_though_the_price_has_risen():
    server = Server(ROOMY, 8192, 64, **TENANTS)
    server.cost = server.cost.scaled(1.3)
    for number in range(100):
        send(server, str(number), 2000, 40, count=2)
    for _ in range(150):
        server.step()
        assert len(server.partial()) <= 2


def test_priorities_come_first_and_flex_work_last():
    server = warm(scheduling_policy="priority", tenant_weights="heavy=100")
    flex = send(server, "heavy", 9000, service_tier="flex")
    usual = send(server, "heavy", 9000, priority=1)
    urgent = [send(server, "light", 9000) for _ in range(3)]
    server.run()
    assert server.finished[-5:] == [request.request_id for request in (*urgent, usual, flex)]


@pytest.mark.parametrize("output", [20, 5000], ids=["its prompts", "its sequences"])
def test_the_tenant_over_its_share_is_refused_first(output):
    server, refused = warm(seqs=32, target_ttft_ms=1000, shed_late=True), Counter()
    for step in range(120):
        for tenant in ["flood"] * 4 + ["chat"] * (step % 10 == 9):
            request = send(server, tenant, 1500, output if tenant == "flood" else 5)
            refused[tenant] += request.is_finished()
        server.step()
    assert refused["flood"] > 100
    assert refused["chat"] == 0


def test_memory_stays_flat_as_tenants_come_and_go():
    server = warm()

    def objects_after(tenants):
        for _ in range(tenants):
            send(server, f"key {len(server.requests)}", 50, 2)
        server.run()
        server.step()
        server.policy.take_metrics()
        return sum(isinstance(found, str) for found in memory_of(server.policy))

    assert objects_after(20) + 5 > objects_after(300)


@pytest.mark.parametrize(
    "draw", [scenarios.crowded, scenarios.with_classes, scenarios.with_holding]
)
def test_one_tenant_changes_no_step(draw):
    def steps(scenario, **knobs):
        server, taken = scenario.server(**scenario.knobs("adaptive"), **knobs), []
        Playback(scenario, server).run(lambda throttled: taken.append(server.schedule(throttled)))
        return [list(batch.tokens.items()) for batch in taken]

    def both_agree(scenario, tally):
        tally.require(steps(scenario) == steps(scenario, tenant_header="x"), "the steps differ")

    search(both_agree, draw, range(2 if draw is scenarios.with_holding else 10))


@pytest.mark.parametrize("prompts", [1, 2])
def test_a_long_prompt_does_not_wait_out_an_overload_of_small_tenants(prompts, mode):
    server = warm(seqs=256, **mode)
    start, sent, document = server.now, 0, None
    while not (document and document.num_output_tokens):
        while server.now >= start + sent / 22:
            send(server, f"user {sent}", 2000, 100)
            sent += 1
        if not document and server.now > start + 2:
            document = send(server, "reader", 20_000, count=prompts)
        server.step()
        assert server.now < start + 2 + 7 * prompts


@pytest.mark.parametrize("slowdown", [1, 100], ids=["a GPU", "a CPU"])
def test_a_flooders_loose_target_gets_no_other_tenant_refused(slowdown):
    knobs = {
        "target_ttft_ms": 120 * slowdown,
        "shed_late": True,
        "tenant_weights": "chat=3,batch=1",
    }
    server = Server(ROOMY, 8192, 16, **TENANTS | knobs)
    server.cost = replace(server.cost, step_overhead_ms=10).scaled(slowdown)
    for length in (300, 1000, 3000, 9000, 500, 100):
        send(server, "warm-up", length, 20)
        server.run()
    send(server, "batch", 9000, 30, count=25, target_ttft_ms=600_000 * slowdown)
    for _ in range(8):
        chat = send(server, "chat", 100, 3)
        assert not chat.is_finished()
        until(server, chat.is_finished, seconds=60 * slowdown)


def test_refusals_and_targets_are_counted_for_the_tenants_in_the_weights():
    server = warm(target_ttft_ms=1000, shed_late=True, tenant_weights="a/b=2")
    server.guard.take_metrics()
    send(server, "secret-key", 100)
    send(server, "a/b", 6000, count=20)
    server.run()
    counts = Counter(server.guard.take_metrics())
    assert counts["tenant_refusals/a/b"] == counts["refusals/default"] > 0
    assert counts["tenant_targets/ttft/met/a/b"] == counts["targets/default/ttft/met"] - 1
    assert counts["tenant_targets/ttft/met/*"] == 1
    assert "secret-key" not in str(counts)
