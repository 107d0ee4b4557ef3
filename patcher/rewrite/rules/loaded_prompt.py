"""Lets a prompt whose KV has been loaded run, when one before it lacks the room that it holds.

Stock stops at the first request that does not fit. With nothing running, no room comes free, and
the server hangs. A policy has no such fault, but a fallback or a trial would bring it back.
From 0.31.0, vLLM visits the requests that hold blocks first.
"""

from patcher.rewrite.edits import SCHEDULE, SCHEDULER, Action, Contains, Edit, Rule

RULE = Rule(
    name="loaded-prompt",
    feature="loaded-prompt",
    fixed_in="0.31.0",
    file=SCHEDULER,
    edits=(
        Edit(
            Action.INSERT_AFTER,
            SCHEDULE,
            "new_blocks = self.kv_cache_manager.allocate_slots(..., delay_cache_blocks=..., **...)",
            """
            if (
                new_blocks is None
                and not self.running
                and self.prefill_policy is None
                and self.connector is not None
                and any(r.num_computed_tokens for r in self.skipped_waiting if r is not request)
            ):
                if request.has_encoder_inputs:
                    self.encoder_cache_manager.free(request)
                step_skipped_waiting.prepend_request(request_queue.pop_request())
                continue
            """,
        ),
    ),
    needs=(Contains(SCHEDULE, "step_skipped_waiting.prepend_request(request)"),),
    upstream=(Contains(SCHEDULE, "self.kv_holding_waiting"),),
)
