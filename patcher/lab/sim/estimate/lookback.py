"""What a model's attention reads of the context, and what it keeps of it."""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from patcher.lab.sim.estimate import layers
from patcher.lab.sim.estimate.config import DoesNotFit, ModelConfig
from patcher.lab.sim.estimate.stack import Kind
from patcher.lab.workload.readers.fields import show

_INDEXED_RATIO = 4  # Of DeepSeek-V4's layers, those compressed this much pick what they read.


@dataclass
class Lookback:
    """One GPU's part, summed over the layers."""

    # For each token of context.
    flops: float = 0.0
    read_bytes: float = 0.0
    stored_bytes: float = 0.0
    # For each query, in layers that see a bounded number of tokens, once the context is that long.
    bounded_flops: float = 0.0
    bounded_bytes: float = 0.0
    layer_bytes: int = 0  # One token in one full layer.


def lookback(config: ModelConfig, kinds: Counter[Kind], gpus: int, value_bytes: int) -> Lookback:
    def one_layer(sliding: bool) -> tuple[float, int]:
        layer = layers.attention(config, sliding)
        if layer.heads % gpus:
            raise DoesNotFit(
                f"--tensor-parallel-size {gpus} does not divide the model's "
                f"{layer.heads} attention heads"
            )
        values = ceil(layer.kv_heads / gpus) * layer.values_per_kv_head
        return layer.flops_per_pair / gpus, values * value_bytes

    def add_bounded(tokens: float, sliding: bool = False) -> None:
        flops, size = one_layer(sliding)
        total.bounded_flops += tokens * flops
        total.bounded_bytes += tokens * size

    full, (flops, size) = kinds[Kind.ATTENTION], one_layer(sliding=False)
    total = Lookback(layer_bytes=size)
    if kinds[Kind.SLIDING]:  # A query is halfway through its chunk on average.
        chunk = config.count("attention_chunk_size", default=0)
        window = config.count("sliding_window", default=0 if chunk else None)
        add_bounded(kinds[Kind.SLIDING] * (window or chunk / 2), sliding=True)
    # Layers' worth of the context that is stored, read whole, and scanned by an indexer.
    stored, whole, scanned = float(full), float(full), 0.0
    if ratios := config.by_layer("compress_ratios")[:full]:
        if any(type(ratio) is not int or ratio < 0 for ratio in ratios):
            config.refuse(f"compress_ratios is {show(ratios)}, not a list of whole numbers")
        stored, picking = sum(1 / ratio for ratio in ratios if ratio), ratios.count(_INDEXED_RATIO)
        scanned = picking / _INDEXED_RATIO
        whole = stored - scanned
        add_bounded(full * config.count("sliding_window") + picking * config.count("index_topk"))
    elif config.get("index_topk"):
        whole, scanned = 0.0, full - config.by_layer("indexer_types")[:full].count("shared")
        add_bounded(full * config.count("index_topk"))
    sharing = config.count("num_kv_shared_layers", default=0) / (full + kinds[Kind.SLIDING])
    total.flops, total.read_bytes = whole * flops, whole * size
    total.stored_bytes = stored * size * (1 - sharing)
    if scanned:  # Every GPU scans the same FP8 keys, at twice the 16-bit rate.
        key = config.count("index_head_dim")
        total.flops += scanned * config.count("index_n_heads") * key
        total.read_bytes += scanned * key
        total.stored_bytes += scanned * key
    if total.stored_bytes <= 0:
        config.refuse("none of its layers keeps the whole context")
    return total
