"""Keeps the running loop's place when priority preemption removes a passed-over request.

Stock moves its index back only for a victim that it scheduled in this step, and so skips
the next request. A policy passes requests over far more often.
https://github.com/vllm-project/vllm/blob/v0.27.1/vllm/v1/core/sched/scheduler.py
"""

from patcher.rewrite.edits import CORE, SCHEDULE, SCHEDULER, Action, Contains, Edit, Rule

RULE = Rule(
    name="priority-preemption",
    feature=CORE,
    fixed_in="0.28.0",
    file=SCHEDULER,
    edits=(
        Edit(
            Action.INSERT_BEFORE,
            SCHEDULE,
            "self.running.remove(preempted_req)",
            """
            if (
                self.prefill_policy is not None
                and preempted_req not in scheduled_running_reqs
                and self.running.index(preempted_req) < req_index
            ):
                req_index -= 1
            """,
        ),
    ),
    upstream=(Contains(SCHEDULE, "if victim_index < req_index: ..."),),
)
