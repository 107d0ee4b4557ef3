"""Builds the policy that a scheduler's configuration asks for, and logs what is in force."""

from collections.abc import Callable
from logging import Logger

from .adaptive import Adaptive
from .driver import PrefillPolicy
from .settings import check_supported, policy_name
from .slots import Slots
from .step_time import StepTimeModel
from .ticket import Scheduler
from .timer import StepTimer

_DEFAULT_LONG_SHARE = 0.04


def build_policy(
    scheduler: Scheduler, logger: Logger, clock: Callable[[], float]
) -> PrefillPolicy | None:
    """None leaves every decision to vLLM."""
    config = scheduler.scheduler_config
    check_supported(scheduler.vllm_config, logger)
    name = policy_name(config)
    if name != "stock" and not config.enable_chunked_prefill:
        logger.warning("vllm-prefill: vLLM turned chunked prefill off, so no policy runs.")
        name = "stock"
    if name == "stock":
        threshold = config.long_prefill_token_threshold
        _log(logger, scheduler, name, **_slot_knobs(1, 1, threshold))
        return None
    if scheduler.vllm_config.model_config.runner_type == "pooling":
        # Older releases keep room for a sampled token, which pooling never has. A chunked
        # prompt of exactly the model length would then never get its last token.
        scheduler.num_sampled_tokens_per_step = 0
    return _adaptive(scheduler, logger, clock) if name == "adaptive" else _slots(scheduler, logger)


def _slots(scheduler: Scheduler, logger: Logger) -> PrefillPolicy:
    config = scheduler.scheduler_config
    slots, long_slots = config.max_num_partial_prefills, config.max_long_partial_prefills
    threshold = config.long_prompt_tokens or int(scheduler.max_model_len * _DEFAULT_LONG_SHARE)
    _log(logger, scheduler, "slots", **_slot_knobs(slots, long_slots, threshold))
    logger.info(
        "vllm-prefill: the threshold only tells long prompts from short and never caps a chunk%s.",
        "; it does nothing here, as every slot may hold a long prompt" * (long_slots == slots),
    )
    planner = Slots(slots, long_slots, threshold, by_priority=config.policy == "priority")
    return PrefillPolicy(scheduler, planner)


def _adaptive(scheduler: Scheduler, logger: Logger, clock: Callable[[], float]) -> PrefillPolicy:
    config = scheduler.scheduler_config
    target_ms = config.target_itl_ms
    _log(logger, scheduler, "adaptive", target_itl_ms=f"{target_ms:g}")

    def warn() -> None:
        logger.warning(
            "vllm-prefill: decodes alone take longer than the %g ms target. Prefills still "
            "advance, slowly. Raise --target-itl-ms or lower --max-num-seqs.",
            target_ms,
        )

    # In a pipeline, a request's tokens are as many steps apart as there are stages.
    stages = scheduler.vllm_config.parallel_config.pipeline_parallel_size
    step_seconds = target_ms / 1000 / stages
    model = StepTimeModel(step_seconds)
    planner = Adaptive(step_seconds, model, config.policy == "priority", warn)
    return PrefillPolicy(scheduler, planner, StepTimer(model, clock, stages))


def _slot_knobs(slots: int, long_slots: int, threshold: int) -> dict[str, int]:
    return {
        "max_num_partial_prefills": slots,
        "max_long_partial_prefills": long_slots,
        "long_prefill_token_threshold": threshold,
    }


def _log(logger: Logger, scheduler: Scheduler, name: str, **knobs: object) -> None:
    config = scheduler.scheduler_config
    logger.info(
        "vllm-prefill: policy=%s max_num_batched_tokens=%d max_num_seqs=%d %s",
        name,
        config.max_num_batched_tokens,
        config.max_num_seqs,
        " ".join(f"{knob}={value}" for knob, value in knobs.items()),
    )
