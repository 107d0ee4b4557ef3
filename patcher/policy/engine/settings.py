"""Validates the policy's knobs inside vLLM, and lets a profile's values yield to the model."""

from operator import attrgetter
from typing import Any

from ..compatibility import conflict
from ..config import policy_name
from ..knobs import KNOBS, TRIAL, Knob
from ..log import logger
from .support import dead_knob, obstacle, prepare_ranks, uses_rust_front_end

THRESHOLD = "long_prefill_token_threshold"
_A_TRIAL = f"vllm-prefill: a trial ({TRIAL.flag}, TRIAL_MINUTES)"


def yield_to_model(engine_args: Any, model_config: Any) -> None:
    model_length = model_config.max_model_len
    if not engine_args.enable_chunked_prefill:
        why = "chunked prefill is off, so prompts cannot be split"
        _yield(engine_args, THRESHOLD, 0, why)
        if engine_args.max_num_batched_tokens < model_length:
            _yield(engine_args, "max_num_batched_tokens", model_length, why)
    if engine_args.long_prefill_token_threshold > model_length:
        _yield(engine_args, THRESHOLD, model_length, "that is the model length")
    if _from_profile(engine_args, "max_num_batched_tokens") and model_config.is_multimodal_model:
        whole_items = engine_args.disable_chunked_mm_input or model_config.is_encoder_decoder
        if whole_items or model_config.is_mm_prefix_lm:
            tokens, modality = engine_args._get_min_mm_batched_tokens(model_config) or (0, "")
            if engine_args.max_num_batched_tokens < tokens:
                why = f"one {modality} input must fit in a step"
                _yield(engine_args, "max_num_batched_tokens", tokens, why)


def settle(config: Any, model_length: int) -> None:
    """Runs whenever a SchedulerConfig is built, so running twice must change nothing."""
    _check_values(config)
    if policy_name(config) != "stock" and not config.enable_chunked_prefill:
        _fall_back(config, "chunked prefill is off, so prompts cannot be split")
    if policy_name(config) == "stock":
        return
    threshold = config.long_prefill_token_threshold or config.long_prompt_tokens
    if not 0 <= threshold <= model_length:
        raise ValueError(
            f"--long-prefill-token-threshold ({threshold}) must be between 0 and the model "
            f"length ({model_length})."
        )
    config.long_prompt_tokens, config.long_prefill_token_threshold = threshold, 0


def _check_values(config: Any) -> None:
    for knob in _turned_on(config) + [TRIAL] * bool(config.prefill_trial_minutes):
        try:
            knob.parser(str(getattr(config, knob.argument)))
        except ValueError as expected:
            raise ValueError(f"{knob.flag} must be {expected}.") from None
    if complaint := conflict(vars(config), attrgetter("flag"), attrgetter("flag")):
        raise ValueError(f"{complaint}.")


def check_supported(vllm_config: Any) -> None:
    config = vllm_config.scheduler_config
    backend = vllm_config.parallel_config.distributed_executor_backend
    for name in ("prefill_live_profile", TRIAL.argument):
        if getattr(config, name) and backend == "external_launcher":
            raise ValueError(
                f"vllm-prefill: --{name.replace('_', '-')} cannot be used under the external "
                "launcher: every rank must schedule alike, and they would not switch in the "
                "same step."
            )
    if why := dead_knob(config):
        raise ValueError(f"vllm-prefill: {why}.")
    if policy_name(config) != "stock" and uses_rust_front_end():
        logger.warning(
            "vllm-prefill: vLLM's Rust front end reads no target headers, and publishes none of "
            "the policy's metrics. VLLM_USE_RUST_FRONTEND=0 brings both back."
        )
    if policy_name(config) != "stock" and (why := obstacle(vllm_config)):
        _fall_back(config, why)
    prepare_ranks(vllm_config)
    if config.prefill_trial_minutes and not config.record_trace:
        raise ValueError(
            f"{_A_TRIAL} needs a folder to record in. Start with --record-trace (RECORD_TRACE)."
        )


def check_at_start(vllm_config: Any) -> None:
    check_supported(vllm_config)
    config = vllm_config.scheduler_config
    may_have_policy = policy_name(config) != "stock" or config.prefill_live_profile
    if config.prefill_trial_minutes and not may_have_policy:
        raise ValueError(f"{_A_TRIAL} needs a policy to try, such as --prefill-policy adaptive.")


def _turned_on(config: Any) -> list[Knob]:
    return [knob for knob in KNOBS if knob.policy and getattr(config, knob.name) != knob.off]


def _fall_back(config: Any, why: str) -> None:
    """Turns off a policy that a profile chose, and refuses one that the user chose."""
    policy, turned_on = policy_name(config), _turned_on(config)
    if own := [knob.flag for knob in turned_on if not _from_profile(config, knob.name)]:
        raise ValueError(
            f"vllm-prefill: the {policy} policy cannot run here: {why}. "
            f"Leave {' and '.join(own)} unset."
        )
    logger.warning("vllm-prefill: the profile's %s policy falls back to stock: %s.", policy, why)
    for knob in turned_on:
        setattr(config, knob.name, knob.off)
    # Under stock the threshold caps chunks, which only the user can have meant.
    threshold = config.long_prefill_token_threshold or config.long_prompt_tokens
    config.long_prefill_token_threshold = 0 if _from_profile(config, THRESHOLD) else threshold
    config.long_prompt_tokens = 0


def _yield(knobs: Any, name: str, value: object, why: str) -> None:
    if _from_profile(knobs, name) and (old := getattr(knobs, name)) != value:
        logger.warning("vllm-prefill: the profile's %s=%s becomes %s: %s.", name, old, value, why)
        setattr(knobs, name, value)


def _from_profile(knobs: Any, name: str) -> bool:
    return name in knobs.prefill_profile_knobs.split(",")
