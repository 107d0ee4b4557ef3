"""Whether data-parallel ranks take their steps together, and can tell each other about them."""

from typing import Any


def is_in_lock_step(vllm_config: Any) -> bool:
    parallel = vllm_config.parallel_config
    return bool(parallel.data_parallel_size > 1 and vllm_config.model_config.is_moe)


def ranks_share_state(vllm_config: Any) -> bool:
    """`collect_dp_state` came with the prefill hold."""
    return hasattr(vllm_config.scheduler_config, "enable_prefill_hold")


def compares_notes(vllm_config: Any) -> bool:
    """Whether the ranks meet after every step. It is the same on each, whatever its policy."""
    can_share = is_in_lock_step(vllm_config) and ranks_share_state(vllm_config)
    return can_share and vllm_config.parallel_config.dp_sync_interval == 1
