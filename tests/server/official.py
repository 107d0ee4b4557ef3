"""The whole official server, patched, without a device or a model."""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.server.serving import serving
from patcher.lab.engine.shape import model_folder
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import cache_folder, stock_tree

from . import plugins

MODEL = "stand-in"
ARGUMENTS = f"""
--served-model-name {MODEL} --enforce-eager --async-scheduling --block-size 16
--max-model-len 65536 --num-gpu-blocks-override 60000 --max-num-batched-tokens 256
--max-num-seqs 32 --distributed-executor-backend tests.server.no_model.SleepingExecutor
"""


def register_platform(folder):
    platform = "[vllm.platform_plugins]\nnone = no_device:name\n"
    plugins.register(folder, plugins.inspect_models_in_this_process, more=platform)
    (folder / "no_device.py").write_text(
        'name = lambda: "patcher.lab.engine.platform.NoDevicePlatform"'
    )


def write_tokenizer(folder):
    """Each number below 1,000 is a token."""
    folder.mkdir()
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(1000)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def official_server(version, folder, flags, entrypoint="vllm.entrypoints.cli.main serve"):
    register_platform(folder)
    command = [sys.executable, "-m", *entrypoint.split(), model_folder()]
    command += ["--tokenizer", write_tokenizer(folder / "tokenizer"), *ARGUMENTS.split(), *flags]
    variables = {
        "STAND_IN_FOLDER": str(folder),
        # The engine's process need not import vLLM again.
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        # Each release would replace the others' cached description of the model.
        "VLLM_CACHE_ROOT": str(cache_folder() / f"vllm-{version}"),
    }
    return serving(patched_tree(stock_tree(version)), command, folder, **variables)


def client_of(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False)


_unique = itertools.count(1000)


def new_prompt(tokens):
    """Token ids that share no prefix with any before."""
    return [next(_unique)] * tokens


def change_profile(server, text):
    """Writes the server's live profile, and waits until it is in force."""
    applied = "vllm:prefill_policy_live_changes_total"
    before = server.metric(applied)
    server.log_file.with_name("next.yaml").write_text(text)
    server.log_file.with_name("next.yaml").replace(server.log_file.with_name("live.yaml"))
    server.wait_until(lambda: server.metric(applied) > before, 20)


def warm_up(client):
    """The policy refuses nothing until steps of several sizes have shown what a token costs."""
    for tokens in (16, 64, 160, 250, 1000) * 8:
        body = {"model": MODEL, "prompt": new_prompt(tokens), "max_tokens": 2}
        client.post("/v1/completions", json=body).raise_for_status()


def burst_of_prompts(client, count, target_in_prompts, headers=None):
    """Streams `count` prompts at once, each with a target of so many times what one takes alone."""

    def send(more_headers):
        body = {"model": MODEL, "prompt": new_prompt(3000), "max_tokens": 1, "stream": True}
        return client.post("/v1/completions", json=body, headers=(headers or {}) | more_headers)

    alone_ms = min(send({}).elapsed.total_seconds() for _ in range(3)) * 1000
    target = {"x-slo-ttft-ms": str(alone_ms * target_in_prompts)}
    with ThreadPoolExecutor(count) as clients:
        return list(clients.map(send, [target] * count))
