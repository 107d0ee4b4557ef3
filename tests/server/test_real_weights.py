"""`vllm-prefill serve` on the CPU, with real weights."""

import json
import math
import subprocess
import sys
import urllib.error
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.server.serving import (
    CHAT_MODEL,
    CPU_ENVIRONMENT,
    REPOSITORY,
    SERVE,
    cpu_tree,
    serving,
)
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.rewrite.rules import RULES_BY_FILE

from . import plugins
from .official import change_profile

pytestmark = pytest.mark.server

CHAT = CPU_ENVIRONMENT | {
    "MODEL": CHAT_MODEL,
    "MAX_MODEL_LEN": "8K",
    "MAX_NUM_BATCHED_TOKENS": "128",
    # In float32 a differently cut prompt cannot round its way to another greedy token.
    "EXTRA_ARGS": "--enforce-eager --dtype float32",
}
SLOTS = CHAT | {"PROFILE": "trace-round1", "MAX_LONG_PARTIAL_PREFILLS": "1"}
QUESTIONS = {
    "long": " ".join(f"Box {n} holds {n * 7 % 31} apples." for n in range(130))
    + " What is in box 2?",
    "short": "What is the capital of France?",
}
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [f"{word} " * 98 for word in ("river", "engine", "music", "winter", "bread", "star")]


def race(server):
    """Sends the short question behind the long one. Returns who answered first, and the answers."""
    first_tokens = []

    def ask(name):
        body = {"messages": [{"role": "user", "content": QUESTIONS[name]}], "stream": True}
        body["cache_salt"] = uuid.uuid4().hex  # Each race starts with nothing cached.
        return server.open("/v1/chat/completions", body | {"temperature": 0, "max_tokens": 12})

    def read(name, stream):
        text = ""
        with stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    text += json.loads(line[6:])["choices"][0]["delta"].get("content") or ""
                    # Stock ends both prompts in one step, so their very first tokens are a tie.
                    has_begun = len(text) > (len("The capital") if name == "short" else 0)
                    if has_begun and name not in first_tokens:
                        first_tokens.append(name)
        if name not in first_tokens:
            first_tokens.append(name)
        return text

    with ThreadPoolExecutor(2) as readers:
        long = readers.submit(read, "long", ask("long"))
        server.wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        short = readers.submit(read, "short", ask("short"))
        return {"long": long.result(), "short": short.result()}, first_tokens


def seeded_answer(server):
    """A prompt of 300 tokens is split when it is new, and not once it is in the cache."""
    body = {"prompt": list(range(1000, 1300)), "seed": 1, "temperature": 1}
    return server.call("/v1/completions", body | {"max_tokens": 8})["choices"][0]["text"]


def embed(server, texts):
    return [item["embedding"] for item in server.call("/v1/embeddings", {"input": texts})["data"]]


def cosine(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def test_the_cpu_build_has_the_official_source():
    def source(tree, name):
        return path.read_bytes() if (path := tree / "vllm" / name).exists() else None

    for name in RULES_BY_FILE:
        assert source(cpu_tree(), name) == source(stock_tree("0.32.0"), name)


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    """Its policy is `slots` until a test changes the live profile, and can be made to fail."""
    folder = tmp_path_factory.mktemp("patched")
    tree = patched_tree(cpu_tree())
    plugins.register(folder, plugins.break_on_demand, plugins.inspect_models_in_this_process)
    (folder / "live.yaml").write_text("format: 1\n")
    variables = SLOTS | {"LIVE_PROFILE": str(folder / "live.yaml")}
    variables["BREAK_IF_THIS_EXISTS"] = str(folder / "break")
    with serving(tree, SERVE, folder, may_fall_back=True, **variables) as server:
        yield server


class TestOneServer:
    def test_it_starts_as_set_and_is_healthy(self, server):
        assert (
            "policy=slots max_num_batched_tokens=128 max_num_seqs=48 max_num_partial_prefills=2 "
            "max_long_partial_prefills=1 long_prefill_token_threshold=8192"
        ) in server.log
        assert server.call("/v1/models")["data"][0]["id"] == CHAT_MODEL
        smoke = [REPOSITORY / "docker/smoke.py", "--url", server.url, "--log", server.log_file]
        subprocess.run([sys.executable, *smoke], check=True)
        subprocess.run([*SERVE[:-1], "health", "--pid", str(server.pid)], check=True)
        assert seeded_answer(server) == seeded_answer(server)

    def test_a_short_request_passes_a_long_one_and_answers_do_not_change(self, server):
        answers, order = race(server)
        change_profile(server, "max_num_partial_prefills: 1\n")
        stock_answers, stock_order = race(server)
        assert (order, stock_order) == (["short", "long"], ["long", "short"])
        assert answers == stock_answers
        assert "Paris" in answers["short"]
        assert "fell back" not in server.log

    def test_streams_go_on_unchanged_when_the_policy_fails(self, server):
        def open_stream(question):
            body = {"prompt": question, "max_tokens": 60, "temperature": 0, "ignore_eos": True}
            return server.open("/v1/completions", body | {"stream": True})

        def read(stream):
            with stream:
                events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]
            return "".join(event["choices"][0]["text"] for event in events)

        change_profile(server, "prefill_policy: adaptive\n")
        questions = [f"Count from {n} upwards in words:" for n in ("one", "ten", "fifty", "ninety")]
        usual = list(map(read, [open_stream(question) for question in questions]))
        server.wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
        streams = [open_stream(question) for question in questions[:3]]
        server.wait_until(lambda: server.metric("vllm:num_requests_running") == 3)
        server.log_file.with_name("break").touch()
        assert list(map(read, [*streams, open_stream(questions[3])])) == usual
        assert server.metric('vllm:prefill_policy_fallbacks_total{cause="policy"') == 1
        labels = f'engine="0",model_name="{CHAT_MODEL}",policy="stock"'
        assert server.metric(f"vllm:prefill_policy_active{{{labels}}}") == 1
        server.wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
        assert server.log.count("fell back") == server.log.count("Traceback") == 1


@pytest.mark.slow
def test_unpatched_vllm_gives_the_same_answers_later_and_dies_of_a_seed(tmp_path):
    with serving(patched_tree(cpu_tree()), SERVE, tmp_path / "patched", **SLOTS) as server:
        answers, _ = race(server)
    with serving(cpu_tree(), SERVE, tmp_path / "stock", **CHAT, PROFILE="stock") as server:
        assert race(server) == (answers, ["long", "short"])
        with pytest.raises(urllib.error.HTTPError):
            seeded_answer(server)
        assert "CPU Generator does not use offset" in server.log


@pytest.mark.slow
def test_a_profile_serves_whole_prompts_to_an_embedding_model(tmp_path):
    command = [*SERVE, EMBEDDER, "--enforce-eager", "--long-prefill-token-threshold", "32"]
    variables = CPU_ENVIRONMENT | {"PROFILE": "trace-round1"}
    with serving(patched_tree(cpu_tree()), command, tmp_path, **variables) as server:
        assert "slots policy falls back to stock" in server.log
        batched = embed(server, TEXTS)
        singles = [embed(server, [text])[0] for text in TEXTS]
    assert min(map(cosine, batched, singles)) >= 0.999
    assert cosine(batched[0], singles[1]) < 0.9


@pytest.mark.slow
def test_stock_dies_when_it_splits_an_embedding_prompt(tmp_path):
    command = [*SERVE, EMBEDDER, "--enforce-eager", "--long-prefill-token-threshold", "32"]
    with serving(cpu_tree(), command, tmp_path, **CPU_ENVIRONMENT) as server:
        with pytest.raises(urllib.error.HTTPError):
            embed(server, TEXTS)
        assert "partial prefill is not supported with MEAN pooling" in server.log
