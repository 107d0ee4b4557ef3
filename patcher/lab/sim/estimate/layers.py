"""The size of one layer of each kind."""

from dataclasses import dataclass

from patcher.lab.sim.estimate.config import ModelConfig

EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True)
class Attention:
    weights: int
    heads: int
    flops_per_pair: int
    kv_heads: int  # What tensor parallelism can split the cache by.
    values_per_kv_head: int  # For each token.


@dataclass(frozen=True)
class Recurrent:
    weights: int
    state_bytes: int


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    weights_each: int
    shared_weights: int


def hidden_size(config: ModelConfig) -> int:
    return config.count("hidden_size", "n_embd")


def attention(config: ModelConfig, sliding: bool = False) -> Attention:
    hidden, heads = hidden_size(config), config.count("num_attention_heads", "n_head")
    if config.get("kv_lora_rank"):
        return _latent_attention(config, hidden, heads)
    if config.get("o_lora_rank"):
        return _compressed_attention(config, hidden, heads)
    own = "swa" if sliding else "global"  # Some models size the two kinds of layer apart.
    size = config.count(
        f"{own}_head_dim", "head_dim", "attention_head_dim", default=max(1, hidden // heads)
    )
    kv_heads = config.count(
        "swa_num_key_value_heads" if sliding else "num_global_key_value_heads",
        "num_key_value_heads",
        default=1 if config.get("multi_query") else heads,
    )
    both = size + config.count("v_head_dim", default=size)
    return Attention(hidden * both * (heads + kv_heads), heads, 2 * heads * both, kv_heads, both)


def _compressed_attention(config: ModelConfig, hidden: int, heads: int) -> Attention:
    """DeepSeek-V4 has one vector as key and value, and low-rank queries and outputs."""
    size = config.count("head_dim")
    weights = config.count("q_lora_rank") * (hidden + heads * size) + hidden * size
    weights += config.count("o_lora_rank") * (heads * size + config.count("o_groups") * hidden)
    return Attention(weights, heads, 4 * heads * size, 1, size)


def _latent_attention(config: ModelConfig, hidden: int, heads: int) -> Attention:
    """MLA caches one compressed vector for all heads."""
    rank, rope = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    plain, value = config.count("qk_nope_head_dim"), config.count("v_head_dim")
    queries, query_rank = heads * (plain + rope), config.count("q_lora_rank", default=0)
    weights = query_rank * (hidden + queries) if query_rank else hidden * queries
    weights += hidden * (rank + rope) + rank * heads * (plain + value) + heads * value * hidden
    # Sparse attention multiplies the compressed vector itself; dense attention expands it first.
    width = 2 * rank + rope if config.get("index_topk") else plain + rope + value
    return Attention(weights, heads, 2 * heads * width, 1, rank + rope)


def recurrent(config: ModelConfig) -> Recurrent:
    """Gated DeltaNet or Mamba-2."""
    if config.get("linear_num_value_heads"):
        key_size = config.count("linear_key_head_dim")
        inner = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
        keys = config.count("linear_num_key_heads") * key_size
    elif config.get("mamba_num_heads", "mamba_n_heads"):
        key_size = config.count("ssm_state_size", "mamba_d_state")
        inner = config.count("mamba_num_heads", "mamba_n_heads")
        inner *= config.count("mamba_head_dim", "mamba_d_head")
        keys = config.count("n_groups", "mamba_n_groups") * key_size
    else:
        config.refuse("its recurrent layers are neither Gated DeltaNet nor Mamba-2")
    kernel = config.count("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", default=4)
    is_wide = config.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    state = inner * key_size * (4 if is_wide else 2) + 2 * (inner + 2 * keys) * (kernel - 1)
    return Recurrent(hidden_size(config) * (3 * inner + 2 * keys), state)


def mlp_weights(config: ModelConfig) -> int:
    usual = 4 * hidden_size(config) if config.get("n_embd") else None
    width = config.count(
        "intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner", default=usual
    )
    return _weights_per_width(config) * width


def experts(config: ModelConfig) -> Experts:
    count = config.count(*EXPERT_KEYS)
    per_token = config.count("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k")
    if per_token > count:
        config.refuse(f"it routes each token to {per_token} of only {count} experts")
    width = config.count("moe_intermediate_size", "intermediate_size")
    shared = config.count(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=width * config.count("n_shared_experts", "num_shared_experts", default=0),
    )
    if config.get("enable_moe_block"):  # Gemma runs a whole MLP beside the experts.
        shared = config.count("intermediate_size")
    each, hidden = _weights_per_width(config), hidden_size(config)
    always = each * shared + hidden * count
    if latent := config.count("moe_latent_size", default=0):  # They work on a narrower vector.
        each, always = each // hidden * latent, always + 2 * hidden * latent
    return Experts(count, per_token, each * width, always)


def _weights_per_width(config: ModelConfig) -> int:
    activation = str(config.get("mlp_hidden_act", "hidden_act", "activation_function"))
    is_gated = "gemma" in str(config.get("model_type")) or not activation.startswith(
        ("gelu", "relu")
    )
    return hidden_size(config) * (3 if is_gated else 2)
