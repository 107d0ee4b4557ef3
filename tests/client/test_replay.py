import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from aiohttp import web

from patcher.cli.main import main
from patcher.errors import UserError
from patcher.lab.client.server import Server
from tests.client.conftest import complete, event, open_stream, token
from tests.report.pages import Page
from tests.workload.samples import chat, jsonl, logged, mooncake, shared_lengths

TWO = jsonl(mooncake(0, 600, [0, 1], output=2), mooncake(0, 700, [0, 2], output=3))


@pytest.fixture
def replay(server, tmp_path, capsys, monkeypatch):
    # Every run starts by waiting this long.
    monkeypatch.setattr("patcher.lab.client.replay._LEAD_S", 0.05)

    def run(content, *options):
        (tmp_path / "trace").write_text(content)
        code = main(["replay", str(tmp_path / "trace"), "--url", server.url, *options])
        output = capsys.readouterr()
        return code, json.loads(output.out) if "--json" in options else output.out + output.err

    return run


def test_lengths_become_token_prompts_that_share_their_prefix(server, replay):
    code, summary = replay(TWO, "--json", "--token-range", "5:50")
    assert (code, summary["format"], summary["times"], summary["failed"]) == (0, 1, "measured", 0)
    assert {path for path, _ in server.received} == {"/v1/completions"}
    bodies = sorted((body for _, body in server.received), key=lambda body: body["max_tokens"])
    assert [(len(b["prompt"]), b["max_tokens"]) for b in bodies] == [(600, 2), (700, 3)]
    assert all(b["ignore_eos"] and b["stream"] and b["model"] == "served" for b in bodies)
    assert shared_lengths([b["prompt"] for b in bodies]) == [512]
    assert sorted(summary["per_request"]["output_tokens"]) == [2, 3]
    assert set(bodies[0]["prompt"]) <= set(range(5, 50))


def test_a_run_repeats_earlier_prompts_only_if_given_their_seed(server, replay):
    _, first = replay(TWO, "--json", "--limit", "1")
    replay(TWO, "--limit", "1")
    replay(TWO, "--limit", "1", "--prompt-seed", str(first["replay"]["prompt_seed"]))
    a, b, c = (body["prompt"] for _, body in server.received)
    assert a == c != b


def test_a_log_is_sent_as_it_was(server, replay):
    body = chat([{"type": "text", "text": "héllo"}], temperature=0.3, priority=2)
    code, text = replay(jsonl(logged(0, body)), "--model", "mine")
    streaming = {"model": "mine", "stream": True, "stream_options": {"include_usage": True}}
    assert server.received == [
        ("/v1/chat/completions", body | streaming | {"return_token_ids": True})
    ]
    assert code == 0
    assert "measured" in text


def test_scoring_and_salts_split_the_cache_as_they_did(server, replay):
    bodies = [chat("a", cache_salt=salt, prompt_logprobs=5) for salt in ("pepper", "pepper", "x")]
    replay(jsonl(*bodies, chat("a", system="Be brief.", echo=True)), "--concurrency", "1")
    *salted, (path, anthropic) = server.received
    a, b, c = (body["cache_salt"] for _, body in salted)
    assert "pepper" != a == b != c
    assert [body["prompt_logprobs"] for _, body in server.received] == [0] * 4
    assert (path, len(anthropic["prompt"])) == ("/v1/completions", 16)


def test_no_request_waits_for_an_answer_or_leaves_early(server, replay):
    all_arrived = asyncio.Event()

    async def answer_once_all_arrived(request, body):
        if len(server.received) == 151:
            all_arrived.set()
        await all_arrived.wait()
        return await complete(request, body)

    server.answer = answer_once_all_arrived
    start = time.perf_counter()
    rows = [*[mooncake(0, 9, [])] * 150, mooncake(1000, 9, [])]
    _, summary = replay(jsonl(*rows), "--json", "--timeout", "20")
    assert (summary["requests"], summary["failed"]) == (151, 0)
    assert server.times[-1] - start >= 1
    assert summary["all"]["ttft_ms"]["p50"] >= 1000


def turns(session, *outputs, delay=0):
    row = {"session_id": session, "input_length": 9, "timestamp": 0, "delay": delay}
    return [row | {"output_length": output} for output in outputs]


def test_a_turn_extends_the_last_and_waits_for_it_even_if_it_failed(server, replay):
    server.answer = lambda r, body: http_error(r) if body["max_tokens"] == 2 else complete(r, body)
    _, summary = replay(jsonl(*turns("a", 2, 3, delay=300), *turns("b", 4, 5)), "--json")
    at = {body["max_tokens"]: number for number, (_, body) in enumerate(server.received)}
    assert server.times[at[3]] - server.times[at[2]] >= 0.3
    first, second = (server.received[at[output]][1]["prompt"] for output in (2, 3))
    assert (second[:9], len(second)) == (first, 9 + 2 + 9)
    assert (summary["sessions"]["started"], summary["sessions"]["finished"]) == (2, 1)


def test_a_concurrency_keeps_so_many_in_flight_whatever_their_times(server, replay):
    in_flight, seen, full = set(), [], asyncio.Event()

    async def answer(request, body):
        in_flight.add(id(request))
        seen.append(len(in_flight))
        if len(in_flight) == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0.02)
        in_flight.remove(id(request))
        return await complete(request, body)

    server.answer = answer
    rows = [mooncake(row * 10**7, 9, []) for row in range(12)]
    _, summary = replay(jsonl(*rows), "--json", "--concurrency", "3", "--timeout", "20")
    assert (summary["requests"], summary["failed"], max(seen)) == (12, 0, 3)


def test_a_request_still_waiting_at_the_time_limit_counts(server, replay):
    def answer(request, body):
        return asyncio.Event().wait() if body["max_tokens"] == 2 else complete(request, body)

    server.answer = answer
    rows = [*turns("a", 2, 3), *turns("b", 4, 5, delay=10**7)]
    options = ["--time-limit-s", "2", "--max-pause-s", "0", "--ttft-ms", "1e6"]
    code, summary = replay(jsonl(*rows), "--json", *options)
    assert (code, summary["requests"], summary["unfinished"], summary["failed"]) == (0, 3, 1, 0)
    assert summary["all"]["ttft_ms"]["max"] >= 1990
    assert summary["inside_targets"] == pytest.approx(2 / 3)
    assert (summary["replay"]["interrupted"], summary["replay"]["not_sent"]) == (False, 1)


def test_classes_and_targets_are_sent_and_reported_apart(server, replay):
    row = mooncake(0, 9, [])
    rows = [row | {"service_tier": "flex"}, row | {"timestamp": 200, "target_ttft_ms": 1e-6}]
    _, summary = replay(jsonl(*rows), "--json", "--concurrency", "1")
    flex, urgent = (body for _, body in server.received)
    assert (flex["service_tier"], flex["vllm_xargs"]) == ("flex", {"service_tier": "flex"})
    assert urgent["vllm_xargs"] == {"target_ttft_ms": 1e-6}
    assert summary["classes"]["flex"]["requests"] == 1
    assert summary["classes"]["default"]["inside_targets"] == 0


def test_tenants_are_sent_in_the_named_header_and_reported_apart(server, replay, monkeypatch):
    row = mooncake(0, 9, [])
    rows = jsonl(row | {"tenant": "Müller"}, row | {"tenant": "sk-secret"}, row)
    options = ["--concurrency", "1", "--show-tenants", "Müller"]
    monkeypatch.setenv("TENANT_HEADER", "X-Team")
    _, summary = replay(rows, "--json", *options)
    assert [headers.get("X-Team") for headers in server.headers] == ["Müller", "unnamed-1", None]
    assert list(summary["tenants"]) == ["Müller", "unnamed-1", "(none)"]
    assert "secret" not in str([summary, server.received])
    monkeypatch.delenv("TENANT_HEADER")
    _, text = replay(rows, *options)
    assert "unnamed-1  served" in text
    assert "not told the tenants" in text


@pytest.mark.parametrize("name", ["X-Team: a", "a\r\nb", "Content-Length", "authorization"])
def test_a_tenant_header_that_would_break_the_request_is_refused(server, replay, name):
    code, text = replay(TWO, "--tenant-header", name)
    assert (code, server.received) == (2, [])
    assert "--tenant-header" in text


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize(("status", "refused"), [(429, 1), (503, 1), (500, 0)])
def test_an_overload_refusal_is_no_crash(server, replay, status, refused, in_stream):
    async def refuse(request):
        error = {"message": "overloaded", "code": status}
        if not in_stream:
            return web.json_response({"error": error}, status=status)
        response = await open_stream(request)
        await response.write(event(error=error))
        return response

    server.answer = lambda r, body: refuse(r) if body["max_tokens"] == 2 else complete(r, body)
    _, summary = replay(TWO, "--json")
    assert (summary["failed"], summary["refused"]) == (1, refused)


async def http_error(request):
    return web.json_response({"error": {"message": "too\x1b[2J long"}}, status=400)


async def redirect(request):
    return web.Response(status=307, headers={"Location": "/v1/elsewhere"})


async def not_streamed(request):
    return web.json_response({"choices": [{"text": "a"}]})


async def broken(request):
    response = await open_stream(request)
    await response.write(token())
    request.transport.close()
    return response


async def stalled(request):
    await (await open_stream(request)).write(token())
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (http_error, "HTTP 400: too\\x1b[2J long"),
        (redirect, "HTTP 307: Temporary Redirect"),
        (not_streamed, "the answer is application/json, not a stream"),
        (broken, "the stream broke"),
        (stalled, "timed out after 2 s"),
    ],
)
def test_a_failure_is_never_a_fast_request(server, replay, fail, cause):
    server.answer = lambda r, body: fail(r) if body["max_tokens"] == 2 else complete(r, body)
    options = ["--timeout", "2", "--ttft-ms", "1e6", "--short-tokens", "600"]
    code, summary = replay(TWO, "--json", "--fail-under", "51%", *options)
    assert (code, summary["errors"], summary["inside_targets"]) == (1, {cause: 1}, 0.5)
    assert summary["short"]["ttft_ms"] is None
    assert len(server.received) == 2


def test_the_gate(server, replay):
    assert replay(TWO, "--fail-under", "1", "--ttft-ms", "1e6")[0] == 0
    code, text = replay(TWO, "--fail-under", "0.5", "--ttft-ms", "1e-6")
    assert code == 1
    assert "0.00% of requests were inside the targets, under the required 50.00%" in text
    server.answer = lambda request, _: http_error(request)
    code, text = replay(TWO)
    assert code == 1
    assert "2 failed: HTTP 400" in text


def test_the_api_key_is_sent_and_never_shown(server, replay, monkeypatch):
    server.api_key = "right-key"
    monkeypatch.setenv("VLLM_API_KEY", "wrong-key")
    code, text = replay(TWO)
    assert code == 2
    assert "HTTP 401 (check the API key)" in text
    assert "wrong-key" not in text
    monkeypatch.setenv("OTHER", "right-key")
    assert replay(TWO, "--api-key-env", "OTHER")[0] == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_partial_result(server, tmp_path, number):
    in_flight = threading.Event()

    def answer(request, body):
        if body["max_tokens"] == 1:
            return complete(request, body)
        in_flight.set()
        return stalled(request)

    server.answer = answer
    rows = [mooncake(0, 9, [], output=1), mooncake(1000, 9, []), mooncake(10**7, 9, [])]
    (tmp_path / "trace").write_text(jsonl(*rows))
    arguments = ["replay", str(tmp_path / "trace"), "--url", server.url, "--json"]
    command, root = [sys.executable, "-m", "patcher", *arguments], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as process:
        try:
            assert in_flight.wait(60)
            process.send_signal(number)
            summary = json.loads(process.communicate(timeout=60)[0])
        finally:
            process.kill()
    assert (process.returncode, summary["requests"]) == (130, 2)
    assert summary["errors"] == {"interrupted": 1}
    assert (summary["replay"]["interrupted"], summary["replay"]["not_sent"]) == (True, 1)


def test_urls(server):
    for ending in ("", "/", "/v1/", "/v1/chat/completions"):
        assert Server(server.url + ending).url == server.url
    address = server.url.removeprefix("http://")
    for bad in (address, f"ftp://{address}", f"{server.url}x", f"http://a:b@{address}"):
        with pytest.raises(UserError, match="the URL"):
            Server(bad)
    with pytest.raises(SystemExit):
        main(["replay", "mixed"])


def test_the_page_is_labelled_measured(replay, tmp_path):
    assert replay(TWO, "--html", str(tmp_path / "page.html"))[0] == 0
    page = Page((tmp_path / "page.html").read_text())
    assert "measured times" in page.text
    assert [curve["name"] for curve in page.figures["Latencies"]] == ["served"] * 3
