"""Where a request's time went, and the line in the log for one that was slow."""

import math
from typing import Any

from ..config import Config
from ..log import logger
from ..recorder.layout import split_text, with_the_rest
from ..recorder.tenants import shown_tenant
from ..step.policy import PrefillPolicy
from ..step.reasons import Reason
from ..targets import extra_args_of
from ..timeline import Timeline
from ..vllm_view.release import Request, Scheduler, max_sequences

# So that an overload cannot flood the log, nor a client's id fill a line.
_LINE_EVERY_S, _LONGEST_ID = 10.0, 120
# Any other reason is that other prompts came first.
_CAUSES: dict[Reason | None, str] = {
    Reason.KV_ROOM: "kv_room",
    Reason.SEQUENCES: "sequence",
    **dict.fromkeys((Reason.COLD_WAIT, Reason.FLEX, Reason.NOT_READY), "hold"),
}


def cause_of_waiting(
    scheduler: Scheduler, output: Any, policy: PrefillPolicy | None, request: Request
) -> str | None:
    """For a prompt that got nothing in this step. Stock gives no reason, but its step shows one."""
    if policy:
        return _CAUSES.get(policy.stats.reason_for(request))
    if scheduler._is_blocked_waiting_status(request.status):
        return "hold"
    if request.num_computed_tokens:
        return None
    if len(scheduler.running) >= max_sequences(scheduler):
        return "sequence"
    spare = scheduler.max_num_scheduled_tokens - output.total_num_scheduled_tokens
    return "kv_room" if spare >= scheduler.block_size else None


class SlowLog:
    def __init__(self) -> None:
        self._next_line = -math.inf
        self._left_out = 0

    def is_due(self, now: float) -> bool:
        if now < self._next_line:
            self._left_out += 1
            return False
        self._next_line = now + _LINE_EVERY_S
        return True

    def slow_prompt(
        self, timeline: Timeline, seconds: float, limit: str, limit_s: float, config: Config
    ) -> None:
        what = "left with no token" if timeline.first_token is None else "had its first token"
        split = split_text(with_the_rest(timeline.spent, seconds))
        text = f"{what} after {seconds:.2f} s, against a {limit} of {limit_s:.2f} s: {split}"
        self._write(timeline.request, text, config)

    def slow_answer(
        self, request: Request, mean_s: float, target_s: float, others_s: float, config: Config
    ) -> None:
        text = (
            f"had {1000 * mean_s:.0f} ms between tokens, against a target of "
            f"{1000 * target_s:.0f} ms: other prompts {1000 * others_s:.0f} ms, "
            f"preemptions {request.num_preemptions}"
        )
        self._write(request, text, config)

    def _write(self, request: Request, text: str, config: Config) -> None:
        named = config.tenant_weights if config.tenant_header else None
        tenant = shown_tenant(extra_args_of(request), named)
        left_out, self._left_out = self._left_out, 0
        logger.info(
            "vllm-prefill: slow request %a (%d prompt tokens%s) %s.%s",
            request.request_id[:_LONGEST_ID],  # A client may choose it.
            request.num_prompt_tokens,
            f", tenant {tenant}" if tenant else "",
            text,
            f" Slow requests not logged since the last one: {left_out}." if left_out else "",
        )
