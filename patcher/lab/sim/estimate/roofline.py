"""Divides a model's work by a GPU's rates."""

from dataclasses import dataclass
from math import ceil, log2

from patcher.lab.engine.shape import ModelShape
from patcher.lab.sim.cost import CostModel, Machine
from patcher.lab.sim.estimate import layers
from patcher.lab.sim.estimate.accuracy import EXPECTED_ERROR, FITTED, Efficiency
from patcher.lab.sim.estimate.config import DoesNotFit, ModelConfig
from patcher.lab.sim.estimate.gpus import Gpu, is_at_least
from patcher.lab.sim.estimate.length import own_length
from patcher.lab.sim.estimate.lookback import lookback
from patcher.lab.sim.estimate.precision import has_fp8_cache, precision
from patcher.lab.sim.estimate.stack import Kind, count_layers
from patcher.lab.sim.estimate.weights import Part, count_weights
from patcher.rewrite.releases import TESTED_RELEASES

# Rules of thumb. The fitted runs have no long prompts, no host tier and no KV sizes.
_ATTENTION_EFFICIENCY = 0.5
_HOST_LINK_EFFICIENCY = 0.8
_ACTIVATIONS_GIB = 1.5
_LAUNCH_MS_PER_LAYER = 30 / 64  # Attention and MLP count apart. As assumed for `reference`.
_MARGIN_GIB = 2  # CUDA graphs, and what vLLM keeps back when it may take all the memory.

_GIB = 2**30
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Deployment:
    gpu: Gpu
    tensor_parallel: int = 1
    memory_utilization: float | None = None  # None: the release's default.
    kv_value_bytes: int = 2  # At most: a checkpoint may ask for 1.
    vllm: str = TESTED_RELEASES[-1]
    # Ranks, each with a copy of all but the routed experts, which they divide among them.
    data_parallel: int = 1

    @property
    def usable_gib(self) -> float:
        """For weights and KV, on each GPU."""
        memory, share = self.gpu.memory_gib, self.memory_utilization
        if share is None:
            share = 1.0 if is_at_least(self.vllm, "0.34") else 0.92
        return max(0.0, min(memory * share, memory - _MARGIN_GIB) - _ACTIVATIONS_GIB)


def estimate_machine(config: ModelConfig, deployment: Deployment) -> Machine:
    """The times and the cache are those of one data-parallel rank."""
    estimate, gpu, count = Estimate(config, deployment), deployment.gpu, deployment.tensor_parallel
    gpus = count * deployment.data_parallel
    where = f"{gpus} x {gpu.name}" if gpus > 1 else gpu.name
    return Machine(
        f"{config.name} on {where} (data sheet; {EXPECTED_ERROR})",
        estimate.cost(),
        estimate.shape(),
        *gpu.defaults_in(deployment.vllm),
        kv_bytes_per_token=ceil(count * estimate.kv_bytes),
        host_link_gb_per_s=round(count * gpu.host_gb_s * _HOST_LINK_EFFICIENCY, 1),
        default_graphs=gpu.graphs_in(deployment.vllm),
    )


class Estimate:
    """Every size is one GPU's part."""

    def __init__(self, config: ModelConfig, deployment: Deployment) -> None:
        self._config, self._deployment = config, deployment
        self._gpu, self._gpus = deployment.gpu, deployment.tensor_parallel
        self._kinds = kinds = count_layers(config)
        self._ranks = deployment.data_parallel
        if self._ranks > 1 and not kinds[Kind.EXPERTS]:
            raise DoesNotFit(
                f"{config.name} has no experts, so its ranks would be independent replicas; "
                "leave out --data-parallel-size"
            )
        self._weights = weights = count_weights(config, kinds)
        self._bytes: dict[Part, float] = {}
        self._flops: dict[Part, float] = {}  # For each token, as if at the 16-bit rate.
        for part, count in weights.by_part.items():
            stored, speed_up = precision(config, part), 1
            if stored.narrow_arithmetic and stored.weight_bytes < 1:
                speed_up = 4 if self._gpu.has_fp4 else 1
            elif stored.narrow_arithmetic and self._gpu.has_fp8:
                speed_up = 2
            is_routed = part is Part.ROUTED_EXPERTS
            used, ranks = (weights.routed_share, self._ranks) if is_routed else (1, 1)
            self._bytes[part] = count * stored.weight_bytes / self._gpus / ranks
            self._flops[part] = 2 * count * used / speed_up / self._gpus
        value_bytes = 1 if has_fp8_cache(config) else deployment.kv_value_bytes
        self._lookback = lookback(config, kinds, self._gpus, value_bytes)
        self.kv_bytes = self._lookback.stored_bytes
        self._vector_bytes = 2 * layers.hidden_size(config)
        self._routed_bytes = self._state_bytes = 0.0
        if kinds[Kind.EXPERTS]:
            each = 2 * config.count("moe_latent_size", default=layers.hidden_size(config))
            self._routed_bytes = kinds[Kind.EXPERTS] * layers.experts(config).per_token * each
        if kinds[Kind.RECURRENT]:
            self._state_bytes = layers.recurrent(config).state_bytes / self._gpus

    def cost(self, reached: Efficiency = FITTED) -> CostModel:
        gpu, gpus, kinds, looks = self._gpu, self._gpus, self._kinds, self._lookback
        bytes_per_s = gpu.bandwidth_gb_s * 1e9 * reached.memory
        matmul = reached.blackwell_matmul if gpu.generation == "blackwell" else reached.matmul
        flops_per_s, pairs_per_s = (gpu.tflops * 1e12 * x for x in (matmul, _ATTENTION_EFFICIENCY))
        expert_bytes = self._bytes.get(Part.ROUTED_EXPERTS, 0)
        expert_flops = self._flops.get(Part.ROUTED_EXPERTS, 0)
        dense_bytes = self._weight_bytes(self._weights.output_head) - expert_bytes

        fixed_us = kinds.total() * (reached.layer_us + reached.all_reduce_us * log2(gpus))
        ranks = self._ranks
        fixed_us += kinds[Kind.EXPERTS] * (reached.routing_us + reached.all_reduce_us * log2(ranks))
        ring_bytes = kinds.total() * self._vector_bytes * 2 * (gpus - 1) / gpus
        # The experts gather every rank's tokens and scatter them back. A step is timed by its
        # slowest rank, as if the others had as many.
        ring_bytes += kinds[Kind.EXPERTS] * self._vector_bytes * 2 * (ranks - 1)
        reached_bytes = expert_bytes * self._weights.routed_share * ranks
        serial_s = (
            ring_bytes / (gpu.link_gb_s * 1e9 * reached.link)
            + expert_flops / flops_per_s
            + self._routed_bytes * reached.routing_copies / bytes_per_s
            + looks.bounded_flops / pairs_per_s
        )
        # A recurrent state is read and written back in every step.
        request_bytes = looks.bounded_bytes + 2 * kinds[Kind.RECURRENT] * self._state_bytes
        return CostModel(
            step_overhead_ms=fixed_us / 1e3,
            weight_read_ms=dense_bytes / bytes_per_s * 1e3,
            per_token_us=(sum(self._flops.values()) - expert_flops) / flops_per_s * 1e6,
            per_attention_pair_ns=looks.flops / pairs_per_s * 1e9,
            per_cached_token_ns=looks.read_bytes / bytes_per_s * 1e9,
            request_latency_ms=reached.request_latency_ms,
            serial_per_token_us=serial_s * 1e6,
            per_request_us=reached.sampling_us + request_bytes / bytes_per_s * 1e6,
            expert_read_ms=expert_bytes / bytes_per_s * 1e3,
            expert_read_per_token_us=reached_bytes / bytes_per_s * 1e6,
            launch_ms=kinds.total() * _LAUNCH_MS_PER_LAYER,
        )

    def shape(self) -> ModelShape:
        stored = self._weight_bytes(self._weights.output_head + self._weights.embeddings)
        usable, block_size = self._deployment.usable_gib, _BLOCK_SIZE
        if self._state_bytes:  # vLLM grows the block until a page of KV can hold a recurrent state.
            block_size *= ceil(self._state_bytes / (_BLOCK_SIZE * self._lookback.layer_bytes))
        blocks = int((usable * _GIB - stored) / (self.kv_bytes * block_size))
        if blocks < 1:
            raise DoesNotFit(
                f"{self._config.name} does not fit on {self._gpu.name}: its weights take "
                f"{stored / _GIB:.1f} GiB of each GPU, and {usable:.1f} GiB is usable; "
                "raise --tensor-parallel-size or choose a larger GPU"
            )
        length = own_length(self._config)
        return ModelShape(length, blocks * block_size, block_size, bool(self._state_bytes))

    def _weight_bytes(self, unquantised: int) -> float:
        return sum(self._bytes.values()) + 2 * unquantised / self._gpus
