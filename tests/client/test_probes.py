import asyncio
import json
import random
from dataclasses import replace

import pytest

from patcher.cli.main import main
from patcher.lab.sim.cost import REFERENCE, CostModel
from patcher.lab.sim.cost_file import load_cost_file
from tests.client.modelled_server import GRAPHS, ModelledServer

GPU = replace(REFERENCE.cost, request_latency_ms=4)
GPU_WITH_SLOW_MIXING = replace(GPU, mixed_step_per_context_token_ns=700)
CPU = CostModel(20, 45, 1700, 150, 9000)  # About 500 tokens/s on a prompt of 4,096.
# Tokens and contexts of steps that no probe has.
STEPS = [([1], [3000]), ([1] * 20, [1500] * 20), ([700], [2000]), ([1, 1, 3000], [900, 5000, 0])]


@pytest.fixture
def calibrate(monkeypatch, capsys):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(server, *options):
        monkeypatch.setattr(asyncio, "run", server.run)
        with server.socket:
            code = main(["calibrate", "--url", server.url, "--json", *map(str, options)])
        output = capsys.readouterr()
        return code, json.loads(output.out or "null"), output.err

    return run


def assert_predicts(document, truth, within):
    fitted = CostModel(**document["cost"])
    expected = [truth.step_seconds(*step) for step in STEPS]
    assert [fitted.step_seconds(*step) for step in STEPS] == pytest.approx(expected, rel=within)


@pytest.mark.parametrize(
    ("cost", "budget", "length"),
    [(GPU, 8192, 131_072), (GPU_WITH_SLOW_MIXING, 512, 32_768), (CPU, 2048, 8192)],
    ids=["gpu", "slow-mixing", "cpu"],
)
def test_probes_recover_the_cost_model_and_the_budget(calibrate, tmp_path, cost, budget, length):
    server = ModelledServer(cost, budget, length)
    code, document, _ = calibrate(server, "-o", tmp_path / "cost.yaml")
    assert (code, document["source"]["token_budget"]) == (0, f"{budget}, inferred")
    assert_predicts(document, cost, within=0.05)
    shape = {"max_model_len": length, "kv_tokens": 200_000, "block_size": 16, "hybrid": False}
    assert document["shape"] == shape
    assert load_cost_file(tmp_path / "cost.yaml").as_document() == document
    assert server.elapsed_s <= 120
    assert len({tuple(prompt[:16]) for prompt in server.prompts}) == len(server.prompts) <= 190


def test_noisy_steps_and_a_given_budget(calibrate):
    noise = random.Random(0)
    server = ModelledServer(CPU, 600, noise=lambda: noise.uniform(0.85, 1.15))
    _, document, _ = calibrate(server, "--max-num-batched-tokens", 600, "--default-budget", 4096)
    assert document["source"]["token_budget"] == "600, given"
    assert document["vllm_defaults"]["max_num_batched_tokens"] == 4096
    assert_predicts(document, CPU, within=0.2)


def test_a_budget_that_cuts_no_probe_is_not_invented(calibrate):
    _, document, notes = calibrate(ModelledServer(GPU, 16_384, length=4096))
    assert document["source"]["token_budget"] == "unknown"
    assert "did not show the token budget" in notes
    assert_predicts(document, GPU, within=0.05)


def test_a_batch_over_the_sequence_limit_is_not_mistaken_for_a_fast_one(calibrate):
    _, document, notes = calibrate(ModelledServer(CPU, 2048, sequences=4), "--seconds", 60)
    assert "no batch of decodes was measured" in notes
    assert_predicts(document, CPU, within=0.1)


def test_a_server_too_slow_to_measure_is_left_at_the_deadline(calibrate):
    server = ModelledServer(CPU.scaled(100), 2048)
    code, _, error = calibrate(server, "--seconds", 5)
    assert (code, server.running) == (2, [])
    assert "raise --seconds" in error
    assert server.elapsed_s == pytest.approx(5, abs=0.1)


def test_a_hybrid_is_recognised_with_its_own_count_of_kv_tokens(calibrate):
    server = ModelledServer(GPU, 2048, length=2048)
    server.cache |= {"block_size": 544, "mamba_block_size": 544, "kv_cache_size_tokens": 90_000}
    shape = calibrate(server, "--seconds", 3)[1]["shape"]
    assert (shape["hybrid"], shape["block_size"], shape["kv_tokens"]) == (True, 544, 90_000)


def test_flags_stand_in_for_missing_metrics(calibrate):
    server = ModelledServer(GPU, 2048, length=2048)
    server.has_metrics = False
    code, document, _ = calibrate(server, "--kv-tokens", 9000, "--block-size", 32, "--seconds", 3)
    assert (code, document["shape"]["kv_tokens"], document["shape"]["block_size"]) == (0, 9000, 32)


@pytest.mark.parametrize(
    ("change", "message", "probes"),
    [
        ({"has_metrics": False}, "give --kv-tokens, --block-size", 0),
        ({"busy": 3}, "3 requests in flight", 0),
        ({"length": 512}, "at least 1,024 tokens", 0),
        ({"status": 500}, "a probe of 256 tokens failed: HTTP 500: refused", 1),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(calibrate, tmp_path, change, message, probes):
    server = ModelledServer(GPU, 2048)
    vars(server).update(change)
    code, _, error = calibrate(server, "-o", tmp_path / "cost.yaml")
    assert (code, len(server.prompts), list(tmp_path.iterdir())) == (2, probes, [])
    assert message in error


def test_an_existing_file_is_refused_before_any_probe(calibrate, tmp_path):
    (tmp_path / "cost.yaml").write_text("mine")
    server = ModelledServer(GPU, 2048)
    code, _, error = calibrate(server, "-o", tmp_path / "cost.yaml")
    assert (code, server.prompts, (tmp_path / "cost.yaml").read_text()) == (2, [], "mine")
    assert "--force" in error


@pytest.mark.parametrize("launch_ms", [0, 40])
def test_probes_find_the_launch_time(calibrate, launch_ms):
    truth = replace(GPU, launch_ms=launch_ms)
    fitted = CostModel(**calibrate(ModelledServer(truth, 8192, 32_768))[1]["cost"])
    for tokens in (500, 600, 4000):
        times = [cost.whole_step_seconds([tokens], [0], GRAPHS) for cost in (fitted, truth)]
        assert times[0] == pytest.approx(times[1], rel=0.05)
