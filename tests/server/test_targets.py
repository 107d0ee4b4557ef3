"""Targets, refusals, live changes and their metrics, on the whole official server."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from patcher.engine.serving import REPOSITORY

from .official import MODEL, burst_of_prompts, client_of, new_prompt, official_server, warm_up

pytestmark = pytest.mark.server

# The server's own target is one that nothing misses, so only a header can cause a refusal.
SHEDDING = """
prefill_policy: adaptive
target_itl_ms: 1000
target_ttft_ms: 600000
min_target_ttft_ms: 1
shed_late: true
"""
OFF = "max_num_partial_prefills: 1\n"
SLOTS = "max_num_partial_prefills: 4\nmax_long_partial_prefills: 4\n"
IMPOSSIBLE = {"x-llm-d-slo-ttft-ms": "1"}
TEXT = "5 " * 600
BODIES = {
    "completions": {"prompt": [TEXT, "6 7", "8"], "n": 2, "max_tokens": 3},
    "chat/completions": {"messages": [{"role": "user", "content": TEXT}], "n": 3, "max_tokens": 3},
    "responses": {"input": TEXT, "max_output_tokens": 3},
}
OURS = "vllm:prefill_policy_"


@pytest.fixture(scope="module", params=["0.24.0", "0.36.0"])
def running(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "live.yaml").write_text(SHEDDING)
    flags = ["--prefill-live-profile", folder / "live.yaml", "--enable-server-load-tracking"]
    flags += ["--no-enable-prefix-caching"]
    with official_server(request.param, folder, flags) as server, client_of(server.url) as client:
        warm_up(client)
        yield server, client


@pytest.fixture
def server(running):
    server, _ = running
    yield server
    server.wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.call("/load") == {"server_load": 0}
    assert "Traceback" not in server.log.partition("Application startup complete")[2]


@pytest.fixture
def client(running, server):
    return running[1]


def post(client, route, headers=None, **fields):
    body = {"model": MODEL} | BODIES[route] | fields
    return client.post(f"/v1/{route}", json=body, headers=headers)


def change_profile(server, client, text):
    def has_applied():
        post(client, "responses")  # Changes are applied between steps.
        return server.metric(f"{OURS}live_changes_total") > before

    before = server.metric(f"{OURS}live_changes_total")
    server.log_file.with_name("next.yaml").write_text(text)
    server.log_file.with_name("next.yaml").replace(server.log_file.with_name("live.yaml"))
    server.wait_until(has_applied)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", BODIES)
def test_a_header_decides_whether_a_request_is_refused(server, client, route, stream):
    generated = server.metric("vllm:generation_tokens_total")
    refused = post(client, route, IMPOSSIBLE, stream=stream)
    assert (refused.status_code, refused.headers.get("retry-after")) == (429, "1")
    assert set(refused.json()["error"]) == {"message", "type", "param", "code"}

    bad = post(client, route, {"x-slo-tpot-ms": "soon"}, stream=stream)
    assert (bad.status_code, bad.json()["error"]["param"]) == (400, "x-slo-tpot-ms")

    accepted = post(client, route, stream=stream)
    assert accepted.status_code == 200
    assert ("text/event-stream" in accepted.headers["content-type"]) == stream
    tokens = {"completions": 18, "chat/completions": 9, "responses": 3}[route]
    server.wait_until(lambda: server.metric("vllm:generation_tokens_total") == generated + tokens)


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
    first_tokens = server.metric("vllm:time_to_first_token_seconds_count")
    body = {"model": MODEL, "prompt": new_prompt(60_000), "stream": True}
    with client.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200
        assert server.metric("vllm:time_to_first_token_seconds_count") == first_tokens
        response.read()


def test_the_policy_changes_under_load_and_every_request_is_answered(server, client):
    def keep_asking(number):
        counts = []
        while not done.is_set():
            body = {"prompt": new_prompt(200 + 400 * number), "max_tokens": 20, "n": 1}
            counts.append(post(client, "completions", **body).json()["usage"]["completion_tokens"])
        return counts

    done = threading.Event()
    with ThreadPoolExecutor(6) as clients:
        load = clients.map(keep_asking, range(6))
        try:
            for text, policy in [(OFF, "stock"), (SLOTS, "slots"), (SHEDDING, "adaptive")]:
                change_profile(server, client, text)
                labels = f'engine="0",model_name="{MODEL}",policy="{policy}"'
                assert server.metric(f"{OURS}active{{{labels}}}") == 1
                if policy != "adaptive":
                    assert post(client, "responses", IMPOSSIBLE).status_code == 200
        finally:
            done.set()
        assert [set(counts) for counts in load] == [{20}] * 6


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
