"""With chunked prefill off, defers a request that the encoder cache or budget would shorten.

https://github.com/vllm-project/vllm/blob/v0.34.0/vllm/v1/core/sched/scheduler.py
"""

from patcher.rewrite.edits import SCHEDULE, SCHEDULER, Action, Contains, Edit, Rule

RULE = Rule(
    name="whole-prompt-encoder",
    feature="whole-prompt-encoder",
    fixed_in="0.34.0",
    file=SCHEDULER,
    edits=(
        # No tokens is vLLM's own signal to defer, and it then keeps the old compute budget.
        # An encoder-only instance runs no language model, so it may take a prompt in parts.
        Edit(
            Action.INSERT_AFTER,
            SCHEDULE,
            "_ = self._try_schedule_encoder_inputs(request, num_computed_tokens, ...)",
            """
            if (
                not self.scheduler_config.enable_chunked_prefill
                and not getattr(self, "is_mm_encoder_only", False)
                and num_computed_tokens + num_new_tokens < request.num_tokens
            ):
                self.encoder_cache_manager.free(request)
                num_new_tokens = 0
            """,
        ),
    ),
    upstream=(
        Contains(
            SCHEDULE,
            """
            if ... and num_new_tokens < request.num_tokens - num_computed_tokens:
                ...
                num_new_tokens = 0
            """,
        ),
    ),
)
