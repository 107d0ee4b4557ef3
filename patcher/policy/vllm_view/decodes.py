"""Decodes are served first: what they take of a step, and what they leave."""

from collections.abc import Collection
from typing import NamedTuple

from .release import Request, Scheduler


class Decodes(NamedTuple):
    tokens: int = 0
    # The cached tokens that they read, and the most that one of them reads.
    context: int = 0
    longest: int = 0
    # The requests that await a further token, in this step or, in a pipeline, a later one.
    requests: int = 0


def measure_decodes(scheduler: Scheduler, paused: Collection[Request] = ()) -> Decodes:
    step = scheduler.current_step
    tokens = context = longest = count = 0
    for request in scheduler.running:
        if request.is_prefill_chunk or (paused and request in paused):
            continue
        settled = request.num_computed_tokens - request.num_output_placeholders
        # vLLM skips a request whose last token is already on its way.
        ahead = 2 if request.num_output_placeholders else 1
        if settled + ahead < request.num_prompt_tokens + request.max_tokens:
            count += 1
            due = request.num_tokens_with_spec - settled
            if due and step >= request.next_decode_eligible_step:
                tokens += due
                context += settled
                if settled > longest:
                    longest = settled
    return Decodes(tokens, context, longest, count)


def prefill_budget(scheduler: Scheduler, token_budget: int, decodes: Decodes) -> int:
    if speculation := scheduler.vllm_config.speculative_config:
        # A drafter appends tokens of its own to each request in the batch.
        config = scheduler.scheduler_config
        requests = min(len(scheduler.running) + 1, config.max_num_seqs)
        drafts = speculation.max_num_new_slots_for_drafting * requests
        token_budget = min(token_budget, config.max_num_batched_tokens - drafts)
    return max(0, token_budget - decodes.tokens)
