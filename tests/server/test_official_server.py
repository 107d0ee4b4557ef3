"""The whole official server, without a model. The tests of a release share one, in this order."""

import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server.serving import REPOSITORY
from patcher.policy.verdict import DECIDED_BY

from .official import (
    MODEL,
    burst_of_prompts,
    change_profile,
    client_of,
    new_prompt,
    official_server,
    warm_up,
)

pytestmark = pytest.mark.server

# The server's own target is one that nothing misses, so only a header can cause a refusal.
SHEDDING = """
prefill_policy: adaptive
target_itl_ms: 1000
target_ttft_ms: 600000
min_target_ttft_ms: 1
shed_late: true
"""
OFF = "tenant_header: off\nmax_num_partial_prefills: 1\n"
SLOTS = "tenant_header: off\nmax_num_partial_prefills: 4\nmax_long_partial_prefills: 4\n"
TWO_LONG_SLOTS = """
tenant_header: off
max_num_partial_prefills: 3
max_long_partial_prefills: 2
long_prefill_token_threshold: 500
"""
ENTRYPOINTS = {
    "0.24.0": "vllm.entrypoints.openai.api_server --model",
    "0.36.0": "vllm.entrypoints.cli.main serve",
}
# The cache is small, so that long answers are preempted.
FLAGS = """
--max-model-len 4096 --num-gpu-blocks-override 300 --max-num-seqs 16
--prefill-policy adaptive --tenant-header x-tenant --enable-server-load-tracking
--enable-log-requests --tenant-weights team/a=3
"""
IMPOSSIBLE = {"x-llm-d-slo-ttft-ms": "1"}
KEY = "a-tenants-key"
TEXT = "5 " * 600
MESSAGES = [{"role": "user", "content": TEXT}]
BODIES = {
    "/v1/completions": {"prompt": [TEXT, "6 7", "8"], "n": 2, "max_tokens": 3},
    "/v1/chat/completions": {"messages": MESSAGES, "n": 3, "max_tokens": 3},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 3},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 3},
    "/invocations": {"messages": MESSAGES, "max_tokens": 3},
    "/inference/v1/generate": {"token_ids": [5] * 600, "sampling_params": {"max_tokens": 3}},
    "/v1/chat/completions/batch": {"messages": [MESSAGES] * 2, "max_tokens": 3},
    "/generative_scoring": {"query": TEXT, "items": ["6"], "label_token_ids": [7, 8]},
}
TOKENS = {
    "/v1/completions": 18,
    "/v1/chat/completions": 9,
    "/v1/chat/completions/batch": 6,
    "/generative_scoring": 1,
}
NEVER_STREAMED = {"/v1/chat/completions/batch", "/generative_scoring"}
WAYS_TO_ASK = [(route, False) for route in BODIES]
WAYS_TO_ASK += [(route, True) for route in BODIES if route not in NEVER_STREAMED]
OUTPUT_TOKENS = 300
OURS = "vllm:prefill_policy_"


@pytest.fixture(scope="module", params=ENTRYPOINTS)
def running(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "live.yaml").write_text(SHEDDING)
    flags = ["--prefill-live-profile", folder / "live.yaml", *FLAGS.split()]
    if request.param >= "0.30":
        flags.append("--enable-scale-out")
    with (
        official_server(request.param, folder, flags, ENTRYPOINTS[request.param]) as server,
        client_of(server.url) as client,
    ):
        warm_up(client)
        yield server, client


@pytest.fixture
def server(running):
    server, _ = running
    logged = len(server.log)
    yield server
    server.wait_until(lambda: server.metric("vllm:num_requests_running") == 0, 20)
    assert server.call("/load") == {"server_load": 0}
    assert "Traceback" not in server.log[logged:]


@pytest.fixture
def client(running, server):
    return running[1]


def post(client, route, headers=None, **fields):
    return client.post(route, json={"model": MODEL} | BODIES[route] | fields, headers=headers)


def as_scheduled(server, client, route, headers=None, **fields):
    """The `extra_args` that the workers get, which all of the request's parts must share."""
    seen = server.log_file.with_name("extra_args.jsonl")
    seen.write_text("")
    response = post(client, route, headers, **fields)
    # The stand-in has no probabilities to score with.
    assert response.status_code == 200 or "No logprobs" in response.text
    first, *others = map(json.loads, seen.read_text().splitlines())
    assert all(other == first for other in others)
    return {name: value for name, value in first.items() if name != DECIDED_BY}


@pytest.mark.parametrize("route", BODIES)
def test_a_tenant_a_tier_and_targets_reach_the_scheduler(server, client, route):
    headers = {"x-tenant": KEY, "x-service-tier": "flex"}
    headers |= {"x-slo-ttft-ms": "90000", "x-slo-tpot-ms": "2000"}
    asked = {"service_tier": "flex", "target_ttft_ms": 90000, "target_itl_ms": 2000}
    claim = {"tenant": "gold"}
    claims = {"vllm_xargs": claim}
    if route == "/inference/v1/generate":
        claims = {"sampling_params": {"max_tokens": 3, "extra_args": claim}}
    assert as_scheduled(server, client, route, headers, **claims) == asked | {"tenant": KEY}
    flex = as_scheduled(server, client, route, service_tier="flex", **claims)
    assert flex == {"service_tier": "flex"}
    assert "SamplingParams(" in server.log
    assert KEY not in server.log + client.get("/metrics").text


def test_only_tenants_with_a_weight_have_a_label(server, client):
    for tenant in ("team/a", KEY):
        post(client, "/v1/messages", {"x-tenant": tenant}).raise_for_status()

    def labels():
        return set(re.findall(r'tenant="(.*?)"', client.get("/metrics").text))

    server.wait_until(lambda: labels() == {"team/a", "*"}, 20)


@contextlib.contextmanager
def busy(server):
    """An idle server refuses nobody. Whatever is sent meanwhile must not reach the workers."""
    body = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    seen = server.log_file.with_name("extra_args.jsonl")
    with server.open("/v1/completions", body) as stream:
        stream.readline()
        server.wait_until(lambda: server.metric("vllm:num_requests_running") == 1, 20)
        seen.write_text("")
        yield
        assert not seen.read_text()
    server.wait_until(lambda: server.metric("vllm:num_requests_running") == 0, 20)


def test_an_idle_server_refuses_nobody(client):
    assert post(client, "/v1/completions", IMPOSSIBLE).status_code == 200


@pytest.mark.parametrize(("route", "stream"), WAYS_TO_ASK)
def test_a_header_decides_whether_a_request_is_refused(server, client, route, stream):
    with busy(server):
        refused = post(client, route, IMPOSSIBLE, stream=stream)
    generated = server.metric("vllm:generation_tokens_total")
    assert (refused.status_code, refused.headers.get("retry-after")) == (422, None)
    assert set(refused.json()["error"]) == {"message", "type", "param", "code"}
    assert "with nothing ahead of it" in refused.json()["error"]["message"]

    for name, value in (("x-slo-tpot-ms", "soon"), ("x-tenant", KEY * 50)):
        bad = post(client, route, {name: value}, stream=stream)
        assert (bad.status_code, bad.json()["error"]["param"]) == (400, name)
        assert KEY not in bad.text + server.log

    accepted = post(client, route, {"x-slo-tpot-ms": "5"}, stream=stream)
    assert accepted.status_code == 200 or "No logprobs" in accepted.text
    assert ("text/event-stream" in accepted.headers["content-type"]) == stream
    raised = {name: value for name, value in accepted.headers.items() if "raised" in name}
    assert raised == {"x-slo-tpot-ms-raised-to": "1000"}
    expected = generated + TOKENS.get(route, 3)
    server.wait_until(lambda: server.metric("vllm:generation_tokens_total") == expected, 20)


def test_the_official_clients_do_not_resend_a_prompt_that_is_too_long(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    too_long, refusals = (server.metric(f"{OURS}{name}_total") for name in ("too_long", "refusals"))
    options = {"api_key": "none", "default_headers": IMPOSSIBLE}
    body = {"model": MODEL, "messages": MESSAGES, "max_tokens": 3}
    for sdk, create in (
        (openai, openai.OpenAI(base_url=f"{server.url}/v1", **options).chat.completions.create),
        (anthropic, anthropic.Anthropic(base_url=server.url, **options).messages.create),
    ):
        with busy(server), pytest.raises(sdk.UnprocessableEntityError, match="too long") as refused:
            create(**body)
        assert refused.value.request.headers["x-stainless-retry-count"] == "0"
    # The alert on overload watches the other counter.
    server.wait_until(lambda: server.metric(f"{OURS}too_long_total") >= too_long + 2, 20)
    assert server.metric(f"{OURS}refusals_total") == refusals


def test_a_backlog_refuses_streams_before_they_start(server, client):
    before = server.metric(f"{OURS}refusals_total")
    responses = burst_of_prompts(client, 24, target_in_prompts=5)
    assert {response.status_code for response in responses} == {200, 503}
    refused = [response for response in responses if response.status_code == 503]
    for response in refused:
        assert int(response.headers["retry-after"]) >= 1
        assert "too busy" in response.json()["error"]["message"]
    assert all(r.text.endswith("data: [DONE]\n\n") for r in responses if r not in refused)
    server.wait_until(lambda: server.metric(f"{OURS}refusals_total") == before + len(refused))


def test_an_accepted_stream_opens_before_its_first_token(server, client):
    pause = server.log_file.with_name("pause")
    body = {"model": MODEL, "prompt": new_prompt(100), "stream": True}
    pause.touch()
    try:
        with client.stream("POST", "/v1/completions", json=body, timeout=20) as response:
            assert response.status_code == 200
            pause.unlink()
            assert response.read().endswith(b"data: [DONE]\n\n")
    finally:
        pause.unlink(missing_ok=True)


def test_the_policy_changes_under_load_and_every_request_is_answered(server, client):
    def keep_asking(number):
        counts = []
        while not done.is_set():
            body = {"prompt": new_prompt(200 + 400 * number), "max_tokens": 20, "n": 1}
            counts.append(
                post(client, "/v1/completions", **body).json()["usage"]["completion_tokens"]
            )
        return counts

    done = threading.Event()
    with ThreadPoolExecutor(6) as clients:
        load = clients.map(keep_asking, range(6))
        try:
            for text, policy in [(OFF, "stock"), (SLOTS, "slots"), (SHEDDING, "adaptive")]:
                change_profile(server, text)
                labels = f'engine="0",model_name="{MODEL}",policy="{policy}"'
                assert server.metric(f"{OURS}active{{{labels}}}") == 1
                if policy != "adaptive":
                    assert post(client, "/v1/responses", IMPOSSIBLE).status_code == 200
        finally:
            done.set()
        assert [set(counts) for counts in load] == [{20}] * 6


def tokens_received(server, number):
    """Every fourth client hangs up: before its first token, or after a few."""
    prompt = [100 + number] * (150 + 700 * (number % 3))
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "stream": True}
    patience = OUTPUT_TOKENS + 1 if number % 4 else number % 8
    received = 0
    with server.open("/v1/completions", body | {"return_token_ids": True}) as stream:
        while received < patience and (line := stream.readline()):
            if line.startswith(b"data: {"):
                received += len(json.loads(line[6:])["choices"][0]["token_ids"])
    return received


@pytest.mark.parametrize(
    "profile", [TWO_LONG_SLOTS, "prefill_policy: adaptive\n"], ids=["slots", "adaptive"]
)
def test_every_client_that_stays_gets_all_its_tokens(server, profile):
    counters = ["vllm:num_preemptions_total", f"{OURS}passed_over_total"]
    if "adaptive" in profile:
        counters += [f"{OURS}predicted_step_seconds_total", f"{OURS}actual_step_seconds_total"]
    change_profile(server, profile)
    before = {name: server.metric(name) for name in counters}
    with ThreadPoolExecutor(24) as clients:
        received = list(clients.map(lambda n: tokens_received(server, n), range(24)))
    assert [count for n, count in enumerate(received) if n % 4] == [OUTPUT_TOKENS] * 18
    server.wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    for gauge in ("vllm:num_requests_running", "vllm:num_requests_waiting", f"{OURS}slots_in_use"):
        assert server.metric(gauge) == 0
    assert [name for name in counters if server.metric(name) == before[name]] == []


def monitoring_queries():
    folder = REPOSITORY / "compose/monitoring"
    dashboard = json.loads((folder / "dashboard.json").read_text())
    (group,) = yaml.safe_load((folder / "alerts.yaml").read_text())["groups"]
    queries = [query for panel in dashboard["panels"] for query in panel["targets"]]
    return [query["expr"] for query in queries + group["rules"]]


def test_the_dashboard_and_alerts_name_only_series_and_labels_that_exist(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    for query in monitoring_queries():
        selectors = re.findall(r"(vllm:\w+)(?:\{(.*?)\})?", query)
        assert selectors, query
        grouped_by = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        for name, selector in selectors:
            wanted = set(re.findall(r'(\w+)="(.*?)"', selector))
            assert any(
                s.name == name and wanted <= s.labels.items() and grouped_by <= s.labels.keys()
                for s in samples
            ), (name, query)
