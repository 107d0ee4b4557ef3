"""Builds the policy that a scheduler's configuration asks for, and logs what is in force."""

from logging import Logger

from .driver import PrefillPolicy
from .settings import check_supported, policy_name
from .slots import Slots
from .ticket import Scheduler

_DEFAULT_LONG_SHARE = 0.04


def build_policy(scheduler: Scheduler, logger: Logger) -> PrefillPolicy | None:
    """None leaves every decision to vLLM."""
    config = scheduler.scheduler_config
    check_supported(scheduler.vllm_config, logger)
    name = policy_name(config)
    if name != "stock" and not config.enable_chunked_prefill:
        logger.warning("vllm-prefill: vLLM turned chunked prefill off, so no policy runs.")
        name = "stock"
    if name == "stock":
        _log(logger, scheduler, name, 1, 1, config.long_prefill_token_threshold)
        return None

    if scheduler.vllm_config.model_config.runner_type == "pooling":
        # Older releases keep room for a sampled token, which pooling never has. A chunked
        # prompt of exactly the model length would then never get its last token.
        scheduler.num_sampled_tokens_per_step = 0
    planner = Slots(
        slots=config.max_num_partial_prefills,
        long_slots=config.max_long_partial_prefills,
        long_threshold=config.long_prompt_tokens
        or int(scheduler.max_model_len * _DEFAULT_LONG_SHARE),
        by_priority=config.policy == "priority",
    )
    _log(logger, scheduler, name, planner.slots, planner.long_slots, planner.long_threshold)
    logger.info(
        "vllm-prefill: the threshold only tells long prompts from short and never caps a chunk%s.",
        "; it does nothing here, as every slot may hold a long prompt"
        if planner.long_slots == planner.slots
        else "",
    )
    return PrefillPolicy(scheduler, planner)


def _log(
    logger: Logger, scheduler: Scheduler, name: str, slots: int, long_slots: int, threshold: int
) -> None:
    logger.info(
        "vllm-prefill: policy=%s max_num_batched_tokens=%d max_num_seqs=%d "
        "max_num_partial_prefills=%d max_long_partial_prefills=%d long_prefill_token_threshold=%d",
        name,
        scheduler.scheduler_config.max_num_batched_tokens,
        scheduler.scheduler_config.max_num_seqs,
        slots,
        long_slots,
        threshold,
    )
