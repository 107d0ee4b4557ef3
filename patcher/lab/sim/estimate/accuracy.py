"""What was fitted to real runs, and how far an estimate can be trusted.

`python -m benchmarks.quality.estimate_accuracy` prints the coefficients and the errors.
"""

from dataclasses import dataclass

from patcher.lab.sim.estimate.config import ModelConfig
from patcher.lab.sim.estimate.gpus import Gpu
from patcher.lab.sim.estimate.precision import precision
from patcher.lab.sim.estimate.stack import Kind, count_layers
from patcher.lab.sim.estimate.weights import count_weights


@dataclass(frozen=True)
class Efficiency:
    # Shares of the data sheet's rates.
    memory: float
    matmul: float
    blackwell_matmul: float
    link: float
    # For each attention, recurrent, MLP or expert layer, in every step.
    layer_us: float
    all_reduce_us: float  # For each doubling of the GPUs.
    routing_us: float
    # How often a token's vector crosses the memory bus for each expert that it is sent to.
    routing_copies: float
    sampling_us: float
    request_latency_ms: float


FITTED = Efficiency(
    memory=0.835,
    matmul=0.635,
    blackwell_matmul=0.399,
    link=0.368,
    layer_us=28.8,
    all_reduce_us=3.57,
    routing_us=18.2,
    routing_copies=13.4,
    sampling_us=4.8,
    request_latency_ms=32.7,
)
# Medians over the runs, each predicted by a fit without its model-and-GPU pair.
TPOT_ERROR, TTFT_ERROR = 0.11, 0.23
EXPECTED_ERROR = f"median error {TPOT_ERROR:.0%} on TPOT, {TTFT_ERROR:.0%} on TTFT"

_SHORT_WINDOW = 128  # The only one among the runs.
_UNMEASURED = {
    "index_topk": "sparse attention",
    "moe_latent_size": "latent experts",
    "block_configs": "layers of different sizes",
    "num_kv_shared_layers": "layers that share their KV",
}


def rough_spots(config: ModelConfig, gpu: Gpu, ranks: int = 1) -> list[str]:
    """Where to expect more than the usual error."""
    kinds, notes = count_layers(config), []
    unmeasured = [feature for key, feature in _UNMEASURED.items() if config.get(key)]
    if ranks > 1:
        unmeasured.append("data-parallel ranks")
    if kinds[Kind.RECURRENT]:
        unmeasured.append("recurrent layers")
    window = kinds[Kind.SLIDING] and config.count("sliding_window", "attention_chunk_size")
    if window > _SHORT_WINDOW:
        unmeasured.append("local attention this wide")
    widths = {precision(config, part).weight_bytes for part in count_weights(config, kinds).by_part}
    if gpu.generation is None:
        unmeasured.append(f"the GPU {gpu.name}")
    elif gpu.generation == "blackwell" and widths == {2}:
        unmeasured.append(f"16-bit weights on {gpu.name}")
    if unmeasured:
        notes.append(
            f"the estimate is rough, as it was never checked with {' or '.join(unmeasured)}; "
            "`vllm-prefill calibrate --url` measures a real server"
        )
    if kinds[Kind.RECURRENT] or window > _SHORT_WINDOW:
        notes.append("the estimated KV size is optimistic; give vLLM's own as --kv-tokens")
    return notes
