"""Ignores the threshold when chunked prefill is off: pooling dies on a split prompt.

https://github.com/vllm-project/vllm/blob/v0.34.0/vllm/v1/core/sched/scheduler.py
"""

from patcher.rewrite.edits import SCHEDULE, SCHEDULER, Action, Contains, Edit, Rule

RULE = Rule(
    name="whole-prompt-threshold",
    feature="whole-prompt-threshold",
    fixed_in="0.34.0",
    file=SCHEDULER,
    edits=(
        # Here and not in the config: vLLM can switch chunking off after validating it.
        Edit(
            Action.INSERT_AFTER,
            "Scheduler.__init__",
            "self.scheduler_config = vllm_config.scheduler_config",
            """
            if not self.scheduler_config.enable_chunked_prefill:
                self.scheduler_config.long_prefill_token_threshold = 0
            """,
        ),
    ),
    upstream=(
        Contains(
            SCHEDULE,
            """
        long_prefill_token_threshold = (
            ... if self.scheduler_config.enable_chunked_prefill and ... else 0
        )
        """,
        ),
        Contains(
            "Scheduler._effective_long_prefill_threshold",
            "not scheduler_config.enable_chunked_prefill",
        ),
    ),
)
