"""Validates the policy's knobs inside vLLM, and lets a profile's values yield to the model.

`knobs` is an EngineArgs or a SchedulerConfig: they name the knobs alike.
"""

import math
from typing import Any

from ..log import logger
from .support import dead_knob, obstacle, steps_in_lock_step, uses_rust_front_end

# Each policy's knobs, with the values that mean "off".
SLOTS_OFF: dict[str, Any] = {"max_num_partial_prefills": 1, "max_long_partial_prefills": 1}
ADAPTIVE_OFF: dict[str, Any] = {
    "prefill_policy": "slots",
    "target_itl_ms": None,
    "target_ttft_ms": None,
    "min_target_itl_ms": None,
    "min_target_ttft_ms": None,
    "max_cold_wait_s": None,
    "shed_late": False,
}
_POLICY_SWITCHES = SLOTS_OFF | ADAPTIVE_OFF
_THRESHOLD = "long_prefill_token_threshold"


def policy_name(knobs: Any) -> str:
    if knobs.prefill_policy == "adaptive":
        return "adaptive"
    return "slots" if knobs.max_num_partial_prefills > 1 else "stock"


def yield_to_model(engine_args: Any, model_config: Any) -> None:
    model_length = model_config.max_model_len
    if not engine_args.enable_chunked_prefill:
        why = "chunked prefill is off, so prompts cannot be split"
        _fall_back(engine_args, why)
        _yield(engine_args, _THRESHOLD, 0, why)
        if engine_args.max_num_batched_tokens < model_length:
            _yield(engine_args, "max_num_batched_tokens", model_length, why)
    if engine_args.long_prefill_token_threshold > model_length:
        _yield(engine_args, _THRESHOLD, model_length, "that is the model length")
    if _from_profile(engine_args, "max_num_batched_tokens") and model_config.is_multimodal_model:
        whole_items = engine_args.disable_chunked_mm_input or model_config.is_encoder_decoder
        if whole_items or model_config.is_mm_prefix_lm:
            tokens, modality = engine_args._get_min_mm_batched_tokens(model_config) or (0, "")
            if engine_args.max_num_batched_tokens < tokens:
                why = f"one {modality} input must fit in a step"
                _yield(engine_args, "max_num_batched_tokens", tokens, why)


def settle(config: Any, model_length: int) -> None:
    """Runs whenever a SchedulerConfig is built, so running twice must change nothing."""
    slots, long_slots = config.max_num_partial_prefills, config.max_long_partial_prefills
    if long_slots > slots:
        raise ValueError(
            f"--max-long-partial-prefills ({long_slots}) cannot exceed "
            f"--max-num-partial-prefills ({slots})."
        )
    _check_adaptive(config)
    if policy_name(config) == "stock":
        return
    if not config.enable_chunked_prefill:
        raise ValueError(_refusal(config, "chunked prefill is off"))
    threshold = config.long_prefill_token_threshold or config.long_prompt_tokens
    if not 0 <= threshold <= model_length:
        raise ValueError(
            f"--long-prefill-token-threshold ({threshold}) must be between 0 and the model "
            f"length ({model_length})."
        )
    config.long_prompt_tokens, config.long_prefill_token_threshold = threshold, 0


def _check_adaptive(config: Any) -> None:
    for name, off in ADAPTIVE_OFF.items():
        value, flag = getattr(config, name), "--" + name.replace("_", "-")
        if value != off and config.prefill_policy != "adaptive":
            raise ValueError(f"{flag} needs --prefill-policy adaptive.")
        if off is None and not (value is None or 0 < value < math.inf):
            raise ValueError(f"{flag} must be above 0.")
    if config.prefill_policy != "adaptive":
        return
    if config.shed_late and config.target_ttft_ms is None:
        raise ValueError("--shed-late needs a --target-ttft-ms to judge by, such as 2000.")
    if config.max_num_partial_prefills > 1 or config.long_prefill_token_threshold:
        raise ValueError(
            "--prefill-policy adaptive takes neither --max-num-partial-prefills nor "
            "--long-prefill-token-threshold."
        )


def check_supported(vllm_config: Any) -> None:
    """At start-up, where a policy that a profile chose gives way to stock."""
    config = vllm_config.scheduler_config
    backend = vllm_config.parallel_config.distributed_executor_backend
    if config.prefill_live_profile and backend == "external_launcher":
        raise ValueError(
            "vllm-prefill: --prefill-live-profile cannot be used under the external launcher: "
            "every rank must schedule alike, and they would not switch in the same step."
        )
    _check_lock_step(vllm_config)
    if why := dead_knob(config):
        raise ValueError(f"vllm-prefill: {why}.")
    if policy_name(config) != "stock" and uses_rust_front_end():
        logger.warning(
            "vllm-prefill: vLLM's Rust front end reads no target headers, and publishes none of "
            "the policy's metrics. VLLM_USE_RUST_FRONTEND=0 brings both back."
        )
    if policy_name(config) != "stock" and (why := obstacle(vllm_config)):
        _fall_back(config, why)
        if not _from_profile(config, _THRESHOLD):
            config.long_prefill_token_threshold = config.long_prompt_tokens
        config.long_prompt_tokens = 0


def check_policy(vllm_config: Any) -> None:
    """For a live change, which is refused instead."""
    _check_lock_step(vllm_config)
    config = vllm_config.scheduler_config
    if why := dead_knob(config):
        raise ValueError(why)
    if policy_name(config) != "stock" and (why := obstacle(vllm_config)):
        raise ValueError(f"the {policy_name(config)} policy cannot run here: {why}.")


def _check_lock_step(vllm_config: Any) -> None:
    if policy_name(vllm_config.scheduler_config) == "adaptive" and steps_in_lock_step(vllm_config):
        # Even from a profile: its large budget would make stock's pauses longer still.
        raise ValueError(
            "vllm-prefill: the adaptive policy cannot run here: data-parallel ranks of an MoE "
            "model step together, so none can time its own steps. Use another profile, with a "
            "small --max-num-batched-tokens such as 1024."
        )


def _fall_back(knobs: Any, why: str) -> None:
    """Turns off a policy that a profile chose, and refuses one that the user chose."""
    turned_on = [name for name, off in _POLICY_SWITCHES.items() if getattr(knobs, name) != off]
    if not all(_from_profile(knobs, name) for name in turned_on):
        raise ValueError(_refusal(knobs, why))
    for name in turned_on:
        _yield(knobs, name, _POLICY_SWITCHES[name], why)


def _refusal(knobs: Any, why: str) -> str:
    return (
        f"vllm-prefill: the {policy_name(knobs)} policy cannot run here: {why}. "
        "Leave --max-num-partial-prefills, --max-long-partial-prefills, --prefill-policy and "
        "--target-itl-ms unset."
    )


def _yield(knobs: Any, name: str, value: object, why: str) -> None:
    if _from_profile(knobs, name) and (old := getattr(knobs, name)) != value:
        logger.warning("vllm-prefill: the profile's %s=%s becomes %s: %s.", name, old, value, why)
        setattr(knobs, name, value)


def _from_profile(knobs: Any, name: str) -> bool:
    return name in knobs.prefill_profile_knobs.split(",")
