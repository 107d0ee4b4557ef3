"""The official server, without a model, through preemptions and disconnects."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from patcher.engine.serving import serving
from patcher.engine.shape import model_folder
from patcher.engine.trees import patched_tree
from patcher.engine.wheels import stock_tree

from .official import register_platform

pytestmark = pytest.mark.server

OUTPUT_TOKENS = 300
SLOTS = (
    "--max-num-partial-prefills 3 --max-long-partial-prefills 2 --long-prefill-token-threshold 500"
)
ADAPTIVE = "--prefill-policy adaptive"
ARGUMENTS = """
--skip-tokenizer-init --enforce-eager --async-scheduling --max-model-len 4096 --block-size 16
--num-gpu-blocks-override 300 --max-num-batched-tokens 256 --max-num-seqs 16
--distributed-executor-backend tests.server.no_model.SleepingExecutor
"""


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
    ("version", "entrypoint", "flags", "logged"),
    [
        ("0.24.0", "-m vllm.entrypoints.openai.api_server --model", SLOTS, "policy=slots"),
        ("0.36.0", "-m vllm.entrypoints.cli.main serve", SLOTS, "policy=slots"),
        ("0.36.0", "-m vllm.entrypoints.cli.main serve", ADAPTIVE, "policy=adaptive"),
    ],
    ids=["0.24.0-slots", "0.36.0-slots", "0.36.0-adaptive"],
)
def test_every_client_that_stays_gets_all_its_tokens(version, entrypoint, flags, logged, tmp_path):
    register_platform(tmp_path)
    command = [sys.executable, *entrypoint.split(), model_folder(), *f"{ARGUMENTS} {flags}".split()]
    with serving(patched_tree(stock_tree(version)), command, tmp_path) as server:
        assert logged in server.log
        with ThreadPoolExecutor(24) as clients:
            received = list(clients.map(lambda n: tokens_received(server, n), range(24)))
        assert [count for n, count in enumerate(received) if n % 4] == [OUTPUT_TOKENS] * 18
        assert server.metric("vllm:num_preemptions_total") > 0
        server.wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
        assert server.metric("vllm:num_requests_running") == 0
        assert server.metric("vllm:num_requests_waiting") == 0
        assert server.metric("vllm:prefill_policy_passed_over_total") > 0
        assert server.metric("vllm:prefill_policy_slots_in_use") == 0
        if flags == ADAPTIVE:
            assert server.metric("vllm:prefill_policy_predicted_step_seconds_total") > 0
            assert server.metric("vllm:prefill_policy_actual_step_seconds_total") > 0
