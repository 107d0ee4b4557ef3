import argparse
import json
from pathlib import Path

import pytest

from patcher.cli.machine_arguments import add_machine_arguments, machine_from_arguments
from patcher.cli.main import main
from patcher.errors import UserError
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.estimate.accuracy import EXPECTED_ERROR, FITTED
from patcher.lab.sim.estimate.config import ModelConfig, read_config
from patcher.lab.sim.estimate.gpus import GPUS
from patcher.lab.sim.estimate.length import overrides_for
from patcher.lab.sim.estimate.precision import precision, quantised
from patcher.lab.sim.estimate.roofline import Deployment, estimate_machine
from patcher.lab.sim.estimate.stack import count_layers
from patcher.lab.sim.estimate.weights import Part, count_weights

CASES = Path(__file__).with_name("model_cases")
QWEN_3B = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 32768,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
MIXTRAL = LLAMA_8B | {"vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
DEEPSEEK_V3 = {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8"},
}
QWEN3_NEXT = {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 151936,
    "max_position_embeddings": 262144,
}
NEMOTRON_H = LLAMA_8B | {
    "hybrid_override_pattern": "M-" * 24 + "*" * 4,
    "intermediate_size": 21504,
    "mlp_hidden_act": "relu2",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "vocab_size": 131072,
}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
DEEPSEEK_V4 = {
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "sliding_window": 128,
    "index_topk": 512,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "expert_dtype": "fp4",
    "vocab_size": 129280,
    "max_position_embeddings": 131072,
}
LLAMA_4_MAVERICK = {
    "model_type": "llama4_text",
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": 8192,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 1,
    "vocab_size": 202048,
    "max_position_embeddings": 131072,
}
GEMMA_3_4B = {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "sliding_window": 1024,
}
GEMMA_4_26B = GEMMA_3_4B | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
NEMOTRON_3_SUPER = NEMOTRON_H | {
    "hybrid_override_pattern": "ME" * 40 + "*" * 8,
    "num_key_value_heads": 2,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_intermediate_size": 2688,
    "moe_latent_size": 1024,
    "moe_shared_expert_intermediate_size": 5376,
}
# Llama's own sizes, as a searched architecture states them, with half the attention dropped.
SEARCHED = LLAMA_8B | {
    "intermediate_size": None,
    "num_key_value_heads": None,
    "block_configs": [
        {"attention": {"no_op": dropped, "n_heads_in_group": 4}, "ffn": {"ffn_mult": 5.25}}
        for dropped in [False, True] * 16
    ],
}


@pytest.fixture
def machine(tmp_path):
    def build(config, flags="--gpu h100"):
        parser = argparse.ArgumentParser()
        add_machine_arguments(parser)
        source = []
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps(config))
            source = ["--model-config", str(tmp_path)]
        return machine_from_arguments(parser.parse_args([*source, *flags.split()]))

    return build


@pytest.mark.parametrize(
    ("values", "billions", "active"),
    [
        (LLAMA_8B, 8.03, 8.03),
        (QWEN_3B, 3.09, 3.09),
        (MIXTRAL, 46.7, 12.9),
        (DEEPSEEK_V3, 671, 37.5),
        (QWEN3_NEXT, 80, 3.8),
        (NEMOTRON_H, 8.1, 8.1),
        (NEMOTRON_3_SUPER, 120, 12.7),
        (DEEPSEEK_V4, 284, 13.3),
        (LLAMA_4_MAVERICK, 400, 17.1),
        (GEMMA_3_4B, 3.88, 3.88),
        (GEMMA_4_26B, 25.2, 3.85),
        (SEARCHED, 7.36, 7.36),
    ],
)
def test_parameter_counts_match_the_models(values, billions, active):
    config = ModelConfig("model", values)
    weights = count_weights(config, count_layers(config))
    idle = weights.in_layers - weights.per_token
    counted = (weights.total / 1e9, (weights.total - idle) / 1e9)
    assert counted == pytest.approx((billions, active), rel=0.01)


def test_llama_on_an_h100_is_near_the_reference(machine):
    estimated = machine(LLAMA_8B, "--gpu h100 --vllm 0.33.0")
    for step in (([1] * 32, [2000] * 32), ([8192], [16384])):
        assert estimated.cost.step_seconds(*step) == pytest.approx(
            REFERENCE.cost.step_seconds(*step), rel=0.1
        )
    assert estimated.shape.kv_tokens == pytest.approx(REFERENCE.shape.kv_tokens, rel=0.12)
    assert (estimated.default_budget, estimated.default_sequences) == (8192, 1024)
    assert machine(LLAMA_8B, "--gpu A100-80GB").default_budget == 2048


@pytest.mark.parametrize(
    ("vllm", "budget", "gib_kept"),
    [("0.27.1", 8192, 14.3), ("0.28.0", 16384, 14.3), ("0.34.0+cu130", 16384, 2)],
)
def test_stocks_defaults_follow_the_release(machine, vllm, budget, gib_kept):
    b200 = machine(LLAMA_8B, f"--gpu b200 --vllm {vllm}")
    kv_gib = b200.shape.kv_tokens * b200.kv_bytes_per_token / 2**30
    assert b200.default_budget == budget
    assert 178.4 - kv_gib - 8.03e9 * 2 / 2**30 - 1.5 == pytest.approx(gib_kept, abs=0.05)


def test_the_host_tier_sees_all_of_a_replicas_gpus(machine):
    two = machine(LLAMA_8B, "--gpu h100 --tensor-parallel-size 2")
    assert (two.kv_bytes_per_token, two.host_link_gb_per_s) == (131072, 102.4)
    latent = machine(DEEPSEEK_V3, "--gpu h200 --tensor-parallel-size 8")
    assert latent.kv_bytes_per_token == 8 * 61 * 576 * 2  # Each GPU keeps a copy.


def test_a_step_reads_the_experts_that_its_tokens_reach(machine):
    cost = machine(MIXTRAL, "--gpu h200").cost
    every_ms = 32 * 8 * 3 * 4096 * 14336 * 2 / (4800e6 * FITTED.memory)
    read = (cost.expert_read_ms, cost.expert_read_per_token_us / 1e3)
    assert read == pytest.approx((every_ms, every_ms * 2 / 8))


def test_data_parallel_ranks_divide_the_experts_and_keep_caches_of_their_own():
    config = ModelConfig("model", DEEPSEEK_V3)
    split = estimate_machine(config, Deployment(GPUS["b200"], tensor_parallel=8))
    rank = estimate_machine(config, Deployment(GPUS["b200"], data_parallel=8))
    assert rank.cost.expert_read_ms == pytest.approx(split.cost.expert_read_ms)
    assert rank.cost.weight_read_ms == pytest.approx(8 * split.cost.weight_read_ms)
    assert rank.kv_bytes_per_token == 61 * 576 * 2
    # Split by heads, each GPU would keep a copy of the one latent cache.
    assert 6 * split.shape.kv_tokens < 8 * rank.shape.kv_tokens < 8 * split.shape.kv_tokens


def test_a_nested_models_length_is_overridden_in_its_section():
    rope = {"rope_type": "default", "rope_theta": 5, "mrope_section": [1, 2]}
    config = quantised(ModelConfig("", {"text_config": QWEN_3B | {"rope_parameters": rope}}), "fp8")
    assert overrides_for(config, 32768) == {}
    overrides = overrides_for(config, 65536)
    assert overrides["hf_overrides.text_config.rope_parameters.mrope_section"] == "[1,2]"
    assert overrides["hf_overrides.text_config.rope_parameters.factor"] == "2.0"


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_scaling": {"rope_type": "llama3"}},
        {"rope_scaling": {"type": "yarn", "factor": 2}},
    ],
)
def test_a_length_that_yarn_cannot_give_is_refused(rope):
    with pytest.raises(UserError, match="would not start"):
        overrides_for(ModelConfig("", QWEN_3B | rope), 65537)


def test_sparse_attention_makes_long_prompts_cheaper(machine):
    flags = "--gpu h200 --tensor-parallel-size 8"
    dense, sparse = machine(DEEPSEEK_V3, flags), machine(DEEPSEEK_V32, flags)
    assert sparse.cost.alone_seconds(160_000) < dense.cost.alone_seconds(160_000)
    assert sparse.cost.per_request_us > dense.cost.per_request_us
    assert sparse.kv_bytes_per_token - dense.kv_bytes_per_token == 8 * 61 * 128


@pytest.mark.parametrize(
    ("config", "gpu", "notes"),
    [
        (LLAMA_8B, "h100", []),
        (LLAMA_8B, "l40s", ["the GPU l40s"]),
        (LLAMA_8B, "b300", ["16-bit weights on b300"]),
        (DEEPSEEK_V4, "b300", ["sparse attention"]),
        (GEMMA_4_26B, "h200", ["local attention", "--kv-tokens"]),
        (NEMOTRON_H, "h100", ["recurrent layers", "--kv-tokens"]),
    ],
)
def test_an_estimate_states_its_error_and_where_it_is_rough(machine, capsys, config, gpu, notes):
    assert EXPECTED_ERROR in machine(config, f"--gpu {gpu}").name
    lines = capsys.readouterr().err.splitlines()
    assert all(note in line for note, line in zip(notes, lines, strict=True))


def test_own_figures_and_a_nested_config_give_the_same(machine):
    flags = "--gpu-tflops 989 --gpu-bandwidth-gb-s 3350 --gpu-memory-gib 79.2"
    own, listed = machine({"hidden_size": 7, "text_config": LLAMA_8B}, flags), machine(LLAMA_8B)
    assert (own.cost, own.shape) == (listed.cost, listed.shape)


@pytest.mark.parametrize(
    ("config", "flags", "kv_bytes"),
    [
        (LLAMA_8B, "", 32 * 8 * 128 * 4),
        (LLAMA_8B, "--kv-cache-dtype fp8", 32 * 8 * 128 * 2),
        (LLAMA_8B, "--tensor-parallel-size 16", 32 * 128 * 4),  # KV heads are repeated.
        (DEEPSEEK_V3, "--tensor-parallel-size 8", 61 * 576 * 2),
        (QWEN3_NEXT, "--tensor-parallel-size 2", 12 * 256 * 4),
        (LLAMA_8B | {"sliding_window_pattern": 4, "sliding_window": 512}, "", 8 * 8 * 128 * 4),
        (LLAMA_8B | {"quantization_config": FP8 | {"kv_cache_quant_algo": "FP8"}}, "", 65536),
        (LLAMA_8B | {"attn_type_list": [1] * 32}, "", 32 * 8 * 128 * 4),
        (SEARCHED, "", 16 * 8 * 128 * 4),
        (GEMMA_4_26B, "", 5 * 2 * 512 * 4),
        (LLAMA_4_MAVERICK, "--tensor-parallel-size 8", 12 * 128 * 4),
        (DEEPSEEK_V32, "--tensor-parallel-size 8", 61 * 128),
        (DEEPSEEK_V4, "--tensor-parallel-size 2", 20 / 128 * 512 * 2 + 21 / 4 * 128),
    ],
)
def test_the_kv_that_each_gpu_reads(machine, config, flags, kv_bytes):
    cost = machine(config, f"--gpu h200 {flags}").cost
    assert cost.per_cached_token_ns == pytest.approx(kv_bytes / (4800 * FITTED.memory))


def test_a_hybrids_block_holds_its_state(machine):
    shape = machine(QWEN3_NEXT, "--gpu h200 --tensor-parallel-size 2").shape
    assert (shape.hybrid, shape.block_size) == (True, 544)


@pytest.mark.parametrize(
    ("section", "gpu", "read", "compute"),
    [
        ({"quant_method": "fp8"}, "h100", 0.535, 0.5),
        ({"quant_method": "fp8"}, "a100-80gb", 0.535, 1),
        ({"quant_algo": "NVFP4"}, "b200", 0.332, 0.25),
        ({"quant_algo": "NVFP4"}, "h100", 0.332, 1),
        ({"quant_method": "awq", "bits": 4}, "h100", 0.317, 1),
        ({"config_groups": {"a": {"weights": {"num_bits": 4}}}}, "h100", 0.317, 1),
    ],
)
def test_quantisation(machine, section, gpu, read, compute):
    plain = machine(LLAMA_8B, f"--gpu {gpu}")
    small = machine({"quantization_config": section, "text_config": LLAMA_8B}, f"--gpu {gpu}")
    assert small.cost.weight_read_ms / plain.cost.weight_read_ms == pytest.approx(read, abs=0.001)
    assert small.cost.per_token_us / plain.cost.per_token_us == pytest.approx(compute)
    assert small.shape.kv_tokens > plain.shape.kv_tokens


def bits(config, *parts):
    return [8 * precision(config, part).weight_bytes for part in parts]


def test_the_reported_cases():
    def case(name):
        return bits(read_config(CASES / name), Part.ATTENTION, Part.MLP)

    assert case("sidecar_quant") == [4.5, 4.5]
    assert case("mixed_quant") == [8, 4.25]
    assert count_layers(read_config(CASES / "all_full_attention")).total() == 16


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["lm_head", "gate", "vision_tower.layers.*", "model.layers.0.self_attn*"], [8, 8, 8, 8]),
        (["model.layers.*.self_attn"], [16, 8, 8, 8]),
        ([f"language_model.model.layers.{n}.self_attn*" for n in range(61)], [16, 8, 8, 8]),
        (["model.layers.0.*", "model.layers.1.*", "model.layers.2.*"], [8, 16, 8, 8]),
        (["re:.*shared_experts.*", r"re:.*mlp\.(up|down)_proj.*"], [8, 16, 16, 8]),
        (["*.ffn.experts.*"], [8, 8, 8, 16]),
    ],
)
def test_modules_that_a_checkpoint_leaves_out(names, expected):
    config = ModelConfig("", DEEPSEEK_V3 | {"quantization_config": FP8 | {"ignore": names}})
    parts = (Part.ATTENTION, Part.MLP, Part.SHARED_EXPERTS, Part.ROUTED_EXPERTS)
    assert bits(config, *parts) == expected


def test_the_quantization_flag_replaces_the_models_own(machine):
    awq = LLAMA_8B | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    fp8 = machine(LLAMA_8B | {"quantization_config": FP8})
    assert machine({"text_config": awq}, "--gpu h100 --quantization fp8") == fp8
    assert machine(LLAMA_8B, "--gpu h100 --quantization int4") == machine(awq)
    plain, narrow = (machine(MIXTRAL, f"--gpu b200 {x}").cost for x in ("", "--quantization fp4"))
    assert narrow.weight_read_ms == pytest.approx(plain.weight_read_ms)
    assert narrow.expert_read_ms == pytest.approx(plain.expert_read_ms * 4.5 / 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "it has no hidden_size"),
        ({"hidden_size": "4096"}, "hidden_size is '4096'"),
        ({"sparse_attention_config": {"on": 1}}, "sparse attention"),
        ({"attn_type_list": [0, 1]}, "lightning attention"),
        ({"block_configs": [1]}, "block_configs are not"),
        ({"compress_ratios": ["4"]}, "not a list of whole numbers"),
        ({"quantization_config": FP8 | {"ignore": ["re:("]}}, "no known weight width"),
        ({"layer_types": ["conv"]}, "'conv' is unknown"),
        ({"mamba_d_state": 16}, "which of its layers are recurrent"),
        ({"layer_types": ["mamba"]}, "no attention layers"),
        ({"quantization_config": {"quant_method": "new"}}, "no known weight width"),
        ({"quantization_config": [1]}, "no known weight width"),
        ({"num_experts": 64, "num_experts_per_tok": 2}, "does not fit on h100"),
    ],
)
def test_models_that_are_refused(machine, change, message):
    with pytest.raises(UserError, match=message):
        machine(LLAMA_8B | change)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (LLAMA_8B, "", "name a GPU"),
        (LLAMA_8B, "--gpu h1000", "no data sheet"),
        (LLAMA_8B, "--gpu h100 --tensor-parallel-size 3", "does not divide"),
        (LLAMA_8B, "--gpu rtx-4090", "pass --max-model-len"),
        ([], "--gpu h100", "not a model's config.json"),
        (None, "--gpu h100", "--gpu needs --model-config"),
        (None, "--quantization fp8", "--quantization needs --model-config"),
        (None, "--cost-model refrence", "no such built-in"),
        (None, "--kv-tokens 1000", "holds 992 tokens, under the model length"),
        (None, "--kv-tokens 8", "holds no block"),
        (None, "--kv-tokens 99999999999", "over the limit"),
        (None, "--hybrid", "needs --block-size"),
    ],
)
def test_flags_that_are_refused(machine, config, flags, message):
    with pytest.raises(UserError, match=message):
        machine(config, flags)


def test_flags_change_only_the_shape(machine):
    assert machine(None, "") == REFERENCE
    hybrid = machine(None, "--cost-model reference-hybrid")
    assert machine(None, "--hybrid --block-size 1072").shape == hybrid.shape
    assert machine(None, "--cost-model reference-hybrid --no-hybrid").shape == REFERENCE.shape


def test_a_saved_estimate_is_the_same_machine(machine, tmp_path):
    direct, path = machine(LLAMA_8B), tmp_path / "cost.yaml"
    assert main(["calibrate", "--model-config", str(tmp_path), "--gpu=h100", "-o", str(path)]) == 0
    saved = machine(None, f"--cost-model {path}")
    assert (saved.name, saved.shape, saved.default_sequences) == (direct.name, direct.shape, 1024)
    assert saved.kv_bytes_per_token == direct.kv_bytes_per_token
    assert saved.cost.coefficients == pytest.approx(direct.cost.coefficients, rel=1e-3)
