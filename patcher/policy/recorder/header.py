"""What a recording says of the server, so that it can be simulated with nothing else."""

import os
import secrets
import sys
from typing import Any

from ..config import policy_name
from ..knobs import off_values
from ..vllm_view.graphs import Graphs
from .layout import FORMAT, KIND

SECRET_VARIABLE = "RECORD_TRACE_SECRET"
_DEFAULTS_VARIABLE = "RECORD_TRACE_STOCK_DEFAULTS"
# Characters. A shorter secret could be guessed, and with it a prompt tested.
_SHORTEST_SECRET = 32


def pass_to_engines(default_budget: int, default_sequences: int) -> None:
    """Runs before the engines' processes start, so that every rank inherits the same secret."""
    os.environ[_DEFAULTS_VARIABLE] = f"{default_budget} {default_sequences}"
    if len(secret()) < _SHORTEST_SECRET:
        raise ValueError(
            f"{SECRET_VARIABLE} must be at least {_SHORTEST_SECRET} random characters, or unset."
        )


def secret() -> bytes:
    if not os.environ.get(SECRET_VARIABLE):
        os.environ[SECRET_VARIABLE] = secrets.token_hex(_SHORTEST_SECRET)
    return os.fsencode(os.environ[SECRET_VARIABLE])


def describe(scheduler: Any, knobs: dict[str, object]) -> dict[str, Any]:
    config = scheduler.vllm_config
    cache, parallel, model = config.cache_config, config.parallel_config, config.model_config
    kv_tokens = cache.kv_cache_size_tokens or cache.num_gpu_blocks * scheduler.block_size
    defaults = os.environ.get(_DEFAULTS_VARIABLE)
    unmodelled = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "LoRA": config.lora_config,
    }
    return {
        "kind": KIND,
        "format": FORMAT,
        "engine": secrets.token_hex(4),
        "rank": parallel.data_parallel_index,
        "vllm_version": sys.modules["vllm"].__version__,
        "model": model.served_model_name,
        "max_model_len": model.max_model_len,
        "kv_tokens": kv_tokens,
        "kv_bytes_per_token": _kv_bytes(scheduler) * parallel.world_size // max(1, kv_tokens),
        "block_size": scheduler.block_size,
        "hash_block_size": scheduler.kv_cache_manager.block_pool.hash_block_size,
        "hybrid": bool(scheduler.need_mamba_block_aligned_split),
        "async_scheduling": bool(config.scheduler_config.async_scheduling),
        "scheduling_policy": config.scheduler_config.policy,
        "graph_sizes": Graphs.of(config).sizes,
        "draft_tokens": scheduler.num_spec_tokens,
        "draft_method": _draft_method(scheduler),
        "stock_defaults": [int(each) for each in defaults.split()] if defaults else None,
        "unmodelled": [name for name, is_on in unmodelled.items() if is_on],
        "knobs": knobs,
    }


def knobs_in_force(scheduler: Any, limits: dict[str, int]) -> dict[str, object]:
    """By their names in a profile. `limits` are those that a live profile has lowered."""
    config = scheduler.scheduler_config
    policy = policy_name(config)
    threshold = config.long_prompt_tokens or config.long_prefill_token_threshold
    knobs = {
        "max_num_batched_tokens": config.max_num_batched_tokens,
        "max_num_seqs": config.max_num_seqs,
        **limits,
        "long_prefill_token_threshold": None if policy == "adaptive" else threshold,
        "kv_offload_gib": scheduler.vllm_config.cache_config.kv_offloading_size,
        "prefill_policy": None if policy == "stock" else policy,
        **{name: getattr(config, name) for name in off_values(policy)},
    }
    return {name: 1 if value is True else value for name, value in knobs.items() if value}


def _draft_method(scheduler: Any) -> str | None:
    """Methods that the scheduler treats alike share a name."""
    if not (speculation := scheduler.vllm_config.speculative_config):
        return None
    if speculation.method == "mtp":
        return "multi-module-mtp" if getattr(scheduler, "num_prefill_lookahead", 1) > 1 else "mtp"
    return "eagle" if scheduler.num_lookahead_tokens else "ngram"


def _kv_bytes(scheduler: Any) -> int:
    """Of one worker. Tensors with a block stride are all views of one allocation."""
    cache = scheduler.kv_cache_config
    if not (tensors := cache.kv_cache_tensors):  # newer releases tell only the workers of them
        return int(cache.max_stage_bytes_per_block * cache.num_blocks)
    is_shared = any(getattr(tensor, "block_stride", 0) for tensor in tensors)
    return int(tensors[0].size if is_shared else sum(tensor.size for tensor in tensors))
