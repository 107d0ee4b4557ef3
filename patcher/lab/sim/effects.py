"""What a real engine adds to the cost model's step times. All of it is off by default.

No cost model holds these. Benchmarks and tests draw them, to see that the policy copes.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effects:
    # The least time of a step that holds a prefill, as where those run without a CUDA graph.
    prefill_floor_ms: float = 0.0
    per_chunk_ms: float = 0.0
    per_image_token_us: float = 0.0
    # Kernels take the time of their tokens rounded up to whole tiles, and small ones to eights.
    tile_tokens: int = 0
    # The standard deviation of the device's time, as a share of it.
    noise: float = 0.0

    # The host's time to launch a step that has a CUDA graph: with a prefill, and without.
    graph_launch_ms: float = 0.0
    decode_launch_ms: float = 0.0
    # The first step compiles kernels for this long, and so does the first without a graph.
    compile_s: float = 0.0
    # With several GPUs, workers launch the steps, and the engine's thread goes on meanwhile.
    has_workers: bool = False
    # The engine's thread needs this many times what `schedule()` really took in the simulator.
    scheduler_cpu: float = 0.0
    # A step of more tokens than this holds the engine's thread for `blocking_ms`, but no longer
    # than the step lasts: infinity blocks to its end, as `prompt_logprobs` does.
    blocking_over_tokens: int = 512
    blocking_ms: float = 0.0
