"""Tells the recorder of each request and step. Every hook is skipped without --record-trace.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/v1/core/sched/scheduler.py
"""

from patcher.rewrite.edits import (
    ENGINE_ARGS,
    SCHEDULER,
    Action,
    Contains,
    Edit,
    Rule,
    add_import,
    wrap,
)

FEATURE = "recorder"
INIT = "Scheduler.__init__"

# The core's wrappers tell it of arrivals, steps and ends.
HOOKS = Rule(
    name="recorder-hooks",
    feature=FEATURE,
    file=SCHEDULER,
    edits=(wrap("Scheduler.shutdown", "prefill_hooks.shutdown"),),
    needs=(Contains(INIT, "self.kv_cache_config = kv_cache_config"),),
)

SETUP = Rule(
    name="recorder-setup",
    feature=FEATURE,
    file=ENGINE_ARGS,
    edits=(
        add_import("from vllm._prefill.recorder.header import pass_to_engines"),
        Edit(
            Action.INSERT_AFTER,
            "EngineArgs._set_default_max_num_seqs_and_batched_tokens_args",
            "(default_max_num_batched_tokens, default_max_num_seqs) = self.get_batch_defaults(...)",
            """
            if self.record_trace:
                pass_to_engines(
                    default_max_num_batched_tokens.get(
                        usage_context, SchedulerConfig.DEFAULT_MAX_NUM_BATCHED_TOKENS
                    ),
                    default_max_num_seqs.get(usage_context, SchedulerConfig.DEFAULT_MAX_NUM_SEQS),
                )
            """,
        ),
    ),
)
