"""How many layers of each kind a model has."""

from collections import Counter
from enum import Enum, auto

from patcher.lab.sim.estimate.config import ModelConfig
from patcher.lab.sim.estimate.layers import EXPERT_KEYS
from patcher.lab.workload.readers.fields import show


class Kind(Enum):
    ATTENTION = auto()
    SLIDING = auto()
    RECURRENT = auto()
    MLP = auto()
    EXPERTS = auto()


_MAX_LAYERS = 4096
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "*"), Kind.ATTENTION),
    "deepseek_sparse_attention": Kind.ATTENTION,
    **dict.fromkeys(("linear_attention", "mamba", "M"), Kind.RECURRENT),
    **dict.fromkeys(("mlp", "-"), Kind.MLP),
    **dict.fromkeys(("moe", "E"), Kind.EXPERTS),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), Kind.SLIDING),
}
# Sized as plain attention, these would be wrong by multiples.
_UNSUPPORTED = {
    "is_encoder_decoder": "an encoder",
    "sparse_attention_config": "block-sparse attention",
    "linear_attn_config": "a kind of linear attention",
}
_RECURRENT_KEYS = ("mamba_d_state", "ssm_state_size", "state_size", "linear_num_value_heads")


def count_layers(config: ModelConfig) -> Counter[Kind]:
    for key, feature in _UNSUPPORTED.items():
        if config.get(key):
            config.refuse(f"it has {feature} ({key}), which the estimate does not cover")
    if any(entry != 1 for entry in config.by_layer("attn_type_list")):  # 1 is full attention.
        config.refuse("it has lightning attention, which the estimate does not cover")
    kinds = Counter(_listed(config) or _periodic(config))
    if config.get(*_RECURRENT_KEYS) and not kinds[Kind.RECURRENT]:
        config.refuse("it does not say which of its layers are recurrent")
    if not kinds[Kind.ATTENTION]:
        kinds[Kind.ATTENTION] = kinds.pop(Kind.SLIDING, 0)
    if not kinds[Kind.ATTENTION]:
        config.refuse("it has no attention layers")
    if not (kinds[Kind.MLP] or kinds[Kind.EXPERTS]):  # Then one follows every layer.
        layers = kinds.total()
        kinds[Kind.EXPERTS] = _expert_layers(config, layers)
        kinds[Kind.MLP] = layers - kinds[Kind.EXPERTS]
    return kinds


def _listed(config: ModelConfig) -> list[Kind]:
    if is_sliding := config.by_layer("hybrid_layer_pattern"):
        return [Kind.SLIDING if each else Kind.ATTENTION for each in is_sliding]
    names = config.by_layer("layer_types", "layers_block_type", "hybrid_override_pattern")
    for name in names:
        if str(name) not in _KINDS:
            config.refuse(f"the layer type {show(name)} is unknown")
    return [_KINDS[name] for name in names]


def _periodic(config: ModelConfig) -> list[Kind]:
    layers = config.count("num_hidden_layers", "n_layer")
    if layers > _MAX_LAYERS:
        config.refuse(f"{layers:,} layers are over the limit of {_MAX_LAYERS:,}")
    other, period = Kind.RECURRENT, config.count("full_attention_interval", default=0)
    if not period:
        other, period = Kind.SLIDING, config.count("sliding_window_pattern", default=1)
    return [other if (index + 1) % period else Kind.ATTENTION for index in range(layers)]


def _expert_layers(config: ModelConfig, layers: int) -> int:
    if not config.count(*EXPERT_KEYS, default=0):
        return 0
    if isinstance(has_experts := config.get("moe_layer_freq"), list):
        return sum(map(bool, has_experts[:layers]))
    first = config.count("first_k_dense_replace", default=0)
    period = config.count(
        "decoder_sparse_step", "moe_layer_freq", "interleave_moe_layer_step", default=1
    )
    dense = config.by_layer("mlp_only_layers")
    return sum((i + 1) % period == 0 and i not in dense for i in range(first, layers))
