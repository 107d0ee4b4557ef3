"""Decodes are served first: this is what they leave."""

from .ticket import Scheduler


def prefill_budget(scheduler: Scheduler, token_budget: int) -> int:
    step = scheduler.current_step
    decode_tokens = 0
    for request in scheduler.running:
        if request.is_prefill_chunk or step < request.next_decode_eligible_step:
            continue
        in_flight = request.num_output_placeholders
        settled = request.num_computed_tokens - in_flight
        # Under async scheduling, vLLM skips a request whose last token is already on its way.
        if not in_flight or settled + 2 < request.num_prompt_tokens + request.max_tokens:
            decode_tokens += request.num_tokens_with_spec - settled
    if speculation := scheduler.vllm_config.speculative_config:
        # A drafter appends tokens of its own to each request in the batch.
        config = scheduler.scheduler_config
        requests = min(len(scheduler.running) + 1, config.max_num_seqs)
        drafts = speculation.max_num_new_slots_for_drafting * requests
        token_budget = min(token_budget, config.max_num_batched_tokens - drafts)
    return max(0, token_budget - decode_tokens)
