"""The set-ups in which a policy cannot be made right."""

import sys
from typing import Any

from ..left_out import IN_THE_PYTHON_FRONT_END, LEFT_OUT, NEEDS
from ..vllm_view.ranks import is_in_lock_step, ranks_share_state

_PACKAGE = "vllm.v1.core.sched"
# Reviewed, and known not to assume stock's chunks. PrefixLM runs with chunking off.
SAFE_SCHEDULERS = frozenset(
    {
        f"{_PACKAGE}.scheduler.Scheduler",
        f"{_PACKAGE}.async_scheduler.AsyncScheduler",
        f"{_PACKAGE}.prefix_lm_scheduler.PrefixLMScheduler",
        f"{_PACKAGE}.prefix_lm_scheduler.PrefixLMAsyncScheduler",
    }
)


def uses_rust_front_end() -> bool:
    """Where vLLM chooses by itself, it writes its choice here before it builds the engine."""
    return bool(getattr(sys.modules["vllm.envs"], "VLLM_USE_RUST_FRONTEND", False))


def dead_knob(config: Any) -> str | None:
    """Says which knob is set that could not work here, if one is."""
    for knob, feature in NEEDS.items():
        name = f"--{knob.replace('_', '-')} ({knob.upper()})"
        if getattr(config, knob) and feature in LEFT_OUT:
            return (
                f"{name} needs the feature `{feature}`, which does not fit this release of vLLM "
                "and was left out of the patch. Unset it, or upgrade vllm-prefill"
            )
        if getattr(config, knob) and feature in IN_THE_PYTHON_FRONT_END and uses_rust_front_end():
            return (
                f"{name} cannot work with vLLM's Rust front end. "
                "Unset it, or set VLLM_USE_RUST_FRONTEND=0"
            )
    return None


def obstacle(vllm_config: Any) -> str | None:
    """Why the chosen policy cannot run under this configuration, or None if it can."""
    try:
        return _known_obstacle(vllm_config)
    except AttributeError as error:
        return f"this release's configuration is not as expected ({error})"


def prepare_ranks(vllm_config: Any) -> None:
    """Has ranks in lock step meet after every step, if `adaptive` runs or may run later.

    vLLM compares this setting among ranks as they start. So a rank that was launched without the
    policy is refused there, and cannot hang the others later.
    """
    config = vllm_config.scheduler_config
    may_run = config.prefill_policy == "adaptive" or config.prefill_live_profile
    if may_run and is_in_lock_step(vllm_config) and ranks_share_state(vllm_config):
        vllm_config.parallel_config.dp_sync_interval = 1


def _known_obstacle(vllm_config: Any) -> str | None:
    config, model = vllm_config.scheduler_config, vllm_config.model_config
    if model.is_diffusion:
        return "diffusion models have no prefill to split into chunks"
    if (chosen := config.scheduler_cls) is not None:
        name = chosen if isinstance(chosen, str) else f"{chosen.__module__}.{chosen.__qualname__}"
        if name not in SAFE_SCHEDULERS:
            return f"the scheduler class {name} may assume stock's chunks"
    parallel, is_adaptive = vllm_config.parallel_config, config.prefill_policy == "adaptive"
    if is_adaptive and parallel.distributed_executor_backend == "external_launcher":
        return (
            "under the external launcher every rank must schedule alike, "
            "and adaptive goes by each rank's own clock"
        )
    if is_adaptive and is_in_lock_step(vllm_config) and not ranks_share_state(vllm_config):
        return (
            "on data-parallel MoE it needs vLLM 0.36.0 or later (until then, a small "
            "--max-num-batched-tokens, such as 1024, shortens the pauses)"
        )
    if getattr(config, "cache_aware_admission_window", 0):
        return "--cache-aware-admission-window also decides who is admitted next"
    # Without a threshold, that flag does nothing.
    if config.long_prompt_tokens and getattr(config, "long_prefill_token_threshold_adaptive", 0):
        return "--long-prefill-token-threshold-adaptive also sizes the chunks"
    if getattr(vllm_config.cache_config, "swa_bounded_replay", False) and any(
        architecture.startswith("DeepseekV41") for architecture in model.architectures
    ):
        return (
            "DeepSeek-V4.1's bounded replay assumes that a cut chunk fills its step "
            "(--no-swa-bounded-replay lifts this)"
        )
    return None
