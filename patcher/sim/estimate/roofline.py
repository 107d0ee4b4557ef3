"""Divides a model's work by a GPU's rates."""

from dataclasses import dataclass
from math import ceil

from patcher.engine.shape import ModelShape
from patcher.errors import UserError
from patcher.sim.cost import CostModel, Machine
from patcher.sim.estimate import layers
from patcher.sim.estimate.config import ModelConfig
from patcher.sim.estimate.gpus import Gpu
from patcher.sim.estimate.precision import precision
from patcher.sim.estimate.stack import Kind, count_layers
from patcher.sim.estimate.weights import count_weights

# Rules of thumb: the share of the data sheet's rate that kernels reach, and fixed costs.
_MEMORY_EFFICIENCY = 0.8
_MATMUL_EFFICIENCY = 0.6
_ATTENTION_EFFICIENCY = 0.5
_STEP_OVERHEAD_MS = 1.5
_ALL_REDUCE_LATENCY_MS = 0.01
_ACTIVATIONS_GIB = 1.5

_GIB = 2**30
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Deployment:
    gpu: Gpu
    tensor_parallel: int = 1
    memory_utilization: float = 0.92
    kv_value_bytes: int = 2


def estimate_machine(config: ModelConfig, deployment: Deployment) -> Machine:
    estimate, gpu, count = _Estimate(config, deployment), deployment.gpu, deployment.tensor_parallel
    name = f"{config.name} on {f'{count} x ' if count > 1 else ''}{gpu.name} (data sheet)"
    return Machine(name, estimate.cost(), estimate.shape(), *gpu.vllm_defaults)


class _Estimate:
    """Every size is one GPU's part."""

    def __init__(self, config: ModelConfig, deployment: Deployment) -> None:
        self._config, self._deployment = config, deployment
        self._gpu, self._gpus = deployment.gpu, deployment.tensor_parallel
        self._kinds = count_layers(config)
        self._weights, self._precision = count_weights(config, self._kinds), precision(config)
        self._attention = attention = layers.attention(config)
        if attention.heads % self._gpus:
            raise UserError(
                f"--tensor-parallel-size {self._gpus} does not divide the model's "
                f"{attention.heads} attention heads"
            )
        values = ceil(attention.kv_heads / self._gpus) * attention.values_per_kv_head
        self._layer_kv_bytes = values * deployment.kv_value_bytes
        self._kv_bytes = self._layer_kv_bytes * self._kinds[Kind.ATTENTION]

    def cost(self) -> CostModel:
        gpu, gpus, weights, kinds = self._gpu, self._gpus, self._weights, self._kinds
        bytes_per_s = gpu.bandwidth_gb_s * 1e9 * _MEMORY_EFFICIENCY
        flops = gpu.tflops * 1e12 * gpus
        speed_up = 2 if self._precision.narrow_arithmetic and gpu.has_fp8 else 1
        pair_s = self._attention.flops_per_pair / (flops * _ATTENTION_EFFICIENCY)
        token_s = 2 * weights.per_token / (flops * speed_up * _MATMUL_EFFICIENCY)
        if kinds[Kind.SLIDING]:  # Past its window, such a layer costs each token the same.
            token_s += kinds[Kind.SLIDING] * self._config.count("sliding_window") * pair_s
        all_reduces = kinds.total() if gpus > 1 else 0
        ring_bytes = 2 * layers.hidden_size(self._config) * 2 * (gpus - 1) / gpus
        token_s += all_reduces * ring_bytes / (gpu.link_gb_s * 1e9)
        read = self._weight_bytes(weights.per_step, weights.output_head)
        return CostModel(
            step_overhead_ms=_STEP_OVERHEAD_MS + all_reduces * _ALL_REDUCE_LATENCY_MS,
            weight_read_ms=read / bytes_per_s * 1e3,
            per_token_us=token_s * 1e6,
            per_attention_pair_ns=kinds[Kind.ATTENTION] * pair_s * 1e9,
            per_cached_token_ns=self._kv_bytes / bytes_per_s * 1e9,
        )

    def shape(self) -> ModelShape:
        weights = self._weights
        stored = self._weight_bytes(weights.in_layers, weights.output_head + weights.embeddings)
        usable = self._gpu.memory_gib * self._deployment.memory_utilization - _ACTIVATIONS_GIB
        hybrid, block_size = bool(self._kinds[Kind.RECURRENT]), _BLOCK_SIZE
        if hybrid:  # vLLM grows the block until a page of KV can hold a recurrent state.
            state = layers.recurrent(self._config).state_bytes / self._gpus
            block_size *= ceil(state / (_BLOCK_SIZE * self._layer_kv_bytes))
        blocks = int((usable * _GIB - stored) / (self._kv_bytes * block_size))
        if blocks < 1:
            raise UserError(
                f"{self._config.name} does not fit on {self._gpu.name}: its weights take "
                f"{stored / _GIB:.1f} GiB of each GPU, and {max(usable, 0):.1f} GiB is usable; "
                "raise --tensor-parallel-size or choose a larger GPU"
            )
        length = self._config.count("max_position_embeddings", "n_positions", "seq_length")
        return ModelShape(length, blocks * block_size, block_size, hybrid)

    def _weight_bytes(self, in_layers: float, unquantised: int) -> float:
        return (in_layers * self._precision.weight_bytes + 2 * unquantised) / self._gpus
