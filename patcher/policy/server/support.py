"""The set-ups in which a policy cannot be made right."""

import sys
from typing import Any

from ..vllm_view.release import has_bounded_replay, has_cache_aware_window
from ..left_out import IN_THE_PYTHON_FRONT_END, LEFT_OUT, NEEDS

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


def steps_in_lock_step(vllm_config: Any) -> bool:
    return bool(
        vllm_config.parallel_config.data_parallel_size > 1 and vllm_config.model_config.is_moe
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
    config, model = vllm_config.scheduler_config, vllm_config.model_config
    if model.is_diffusion:
        return "diffusion models schedule whole canvases of tokens"
    if (chosen := config.scheduler_cls) is not None:
        name = chosen if isinstance(chosen, str) else f"{chosen.__module__}.{chosen.__qualname__}"
        if name not in SAFE_SCHEDULERS:
            return f"the scheduler class {name} may assume stock's chunks"
    backend = vllm_config.parallel_config.distributed_executor_backend
    if config.prefill_policy == "adaptive" and backend == "external_launcher":
        return "under the external launcher every rank must schedule alike, and it reads a clock"
    if has_cache_aware_window(vllm_config):
        return "--cache-aware-admission-window also decides who is admitted next"
    if has_bounded_replay(vllm_config) and any(
        architecture.startswith("DeepseekV41") for architecture in model.architectures
    ):
        return (
            "DeepSeek-V4.1's bounded replay assumes that a cut chunk fills its step "
            "(--no-swa-bounded-replay lifts this)"
        )
    return None
