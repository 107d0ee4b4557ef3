"""Lets the policy size chunks and choose admissions in `schedule()`.

Every inline hook is skipped when no policy is on, so the default stays stock.
https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/v1/core/sched/scheduler.py
"""

from patcher.rewrite.edits import (
    CORE,
    IMPORT_HOOKS,
    SCHEDULE,
    SCHEDULER,
    Action,
    Contains,
    Edit,
    Rule,
    wrap,
)

INIT = "Scheduler.__init__"

RUNNING_LOOP = """
while ...:
    ...
    request = self.running[...]
    ...
"""
WAITING_LOOP = """
while ...:
    ...
    request = request_queue.peek_request()
    ...
"""
ALLOCATION = "self.kv_cache_manager.allocate_slots(...)"

# What the policy reads from the scheduler.
SCHEDULER_ATTRIBUTES = (
    "_pause_state",
    "block_size",
    "current_step",
    "finished_req_ids",
    "finished_recving_kv_req_ids",
    "kv_cache_manager",
    "lora_config",
    "max_num_running_reqs",
    "max_num_scheduled_tokens",
    "need_mamba_block_aligned_split",
    "num_sampled_tokens_per_step",
    "num_spec_tokens",
    "num_waiting_for_streaming_input",
    "requests",
    "running",
)

# A request that the policy does not admit is already off the queue.
PASS_OVER = """
if (
    self.prefill_policy is not None
    and not load_kv_async
    and not self.prefill_policy.admits(request_queue, request, num_computed_tokens, num_new_tokens)
):
    if request.has_encoder_inputs:
        self.encoder_cache_manager.free(request)
    continue
"""


def before_admission(code: str) -> Edit:
    """Where vLLM has made all of its own cuts to a first chunk, and has allocated nothing."""
    action = Action.AFTER_LAST_ASSIGNMENT
    return Edit(action, SCHEDULE, WAITING_LOOP, code, name="num_new_tokens", ahead_of=ALLOCATION)


def _under_a_policy(call: str, condition: str = "") -> str:
    return f"if self.prefill_policy is not None{condition}:\n    {call}"


RULE = Rule(
    name="policy-hooks",
    feature=CORE,
    file=SCHEDULER,
    edits=(
        # For the other features' edits to this file too.
        IMPORT_HOOKS,
        wrap(INIT, "prefill_hooks.init"),
        wrap(SCHEDULE, "prefill_hooks.schedule"),
        wrap("Scheduler.add_request", "prefill_hooks.add_request"),
        wrap("Scheduler.update_from_output", "prefill_hooks.update_from_output"),
        wrap("Scheduler._free_request", "prefill_hooks.free_request"),
        Edit(
            Action.INSERT_BEFORE,
            SCHEDULE,
            RUNNING_LOOP,
            _under_a_policy(
                "preempted_reqs += self.prefill_policy.begin_step("
                "token_budget, defer_prefills, num_scheduled_tokens)"
            ),
        ),
        # Before vLLM's own cuts, which then apply to the policy's chunk.
        Edit(
            Action.AFTER_FIRST_ASSIGNMENT,
            SCHEDULE,
            RUNNING_LOOP,
            _under_a_policy(
                "num_new_tokens = self.prefill_policy.running_chunk(request, num_new_tokens)",
                " and (request.is_prefill_chunk or self.prefill_policy.paused)",
            ),
            name="num_new_tokens",
            ahead_of=ALLOCATION,
        ),
        Edit(
            Action.ADD_CONDITION,
            SCHEDULE,
            WAITING_LOOP,
            "self.prefill_policy is None or self.prefill_policy.offer_next()",
        ),
        Edit(
            Action.INSERT_BEFORE,
            SCHEDULE,
            "assert num_new_tokens > 0",
            _under_a_policy(
                "num_new_tokens = self.prefill_policy.first_chunk("
                "request, num_computed_tokens, num_new_tokens)"
            ),
        ),
        before_admission(PASS_OVER),
    ),
    needs=(
        Contains(SCHEDULE, "token_budget = ..."),
        Contains(SCHEDULE, "defer_prefills = ..."),
        Contains(SCHEDULE, "load_kv_async = False"),
        Contains(SCHEDULE, "preempted_reqs.append(preempted_req)"),
        Contains(SCHEDULE, "num_computed_tokens = request.num_computed_tokens"),
        Contains(SCHEDULE, "num_scheduled_tokens[request_id] = num_new_tokens"),
        Contains(SCHEDULE, "self._mamba_block_aligned_split(request, num_new_tokens)"),
        Contains(INIT, "self.waiting = create_request_queue(...)"),
        Contains("Scheduler._update_after_schedule", "request.is_prefill_chunk = ..."),
        Contains("Scheduler._preempt_request", "self.waiting.prepend_request(request)"),
        Contains("Scheduler._is_blocked_waiting_status", "status"),
        Contains("Scheduler._request_remaining_blocks", "request"),
        *(Contains(INIT, f"self.{name}") for name in SCHEDULER_ATTRIBUTES),
    ),
)
