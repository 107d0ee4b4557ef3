"""Where a request's time went, and the line in the log for one that was slow."""

import math
from collections.abc import Callable
from typing import Any

from ..config import Config
from ..log import logger
from ..recorder.layout import SPENT_ON, split_text, with_the_rest
from ..recorder.tenants import shown_tenant
from ..step.policy import PrefillPolicy
from ..step.reasons import Reason
from ..targets import extra_args_of
from ..vllm_view.release import Release, Request, Scheduler

_LINE_EVERY_S = 10.0
_LONGEST_ID = 120
# Any other reason is that other prompts came first.
_CAUSES: dict[Reason | None, str] = {
    Reason.KV_ROOM: "kv_room",
    Reason.SEQUENCES: "sequence",
    **dict.fromkeys((Reason.COLD_WAIT, Reason.FLEX, Reason.NOT_READY), "hold"),
}


class Prompt:
    """A request until its first token."""

    __slots__ = ("_cause", "_since", "arrived", "queued", "request", "spent")

    def __init__(self, request: Any, arrived: float, queued: float) -> None:
        self.request, self.arrived, self.queued = request, arrived, queued
        # On the request too, for the recorder.
        self.spent = request.prefill_spent = dict.fromkeys(SPENT_ON, 0.0)
        self._cause: str | None = None
        self._since = queued

    def waits_for(self, cause: str | None, now: float) -> None:
        if self._cause:
            self.spent[self._cause] += now - self._since
        self._cause, self._since = cause, now


def causes_of_waiting(
    scheduler: Scheduler, release: Release, output: Any, policy: PrefillPolicy | None
) -> Callable[[Request], str | None]:
    """For the prompts that got nothing in this step. Stock gives no reason, but its step shows."""
    if policy:
        reasons = policy.explain()
        return lambda request: _CAUSES.get(reasons.get(request.request_id))
    spare = scheduler.max_num_scheduled_tokens - output.total_num_scheduled_tokens
    is_full = len(scheduler.running) >= release.max_sequences
    usual = "sequence" if is_full else "kv_room" if spare >= scheduler.block_size else None

    def cause_of(request: Request) -> str | None:
        if scheduler._is_blocked_waiting_status(request.status):
            return "hold"
        return None if request.num_computed_tokens else usual

    return cause_of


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
        self, prompt: Prompt, seconds: float, limit: str, limit_s: float, ok: bool, config: Config
    ) -> None:
        """`ok` is False for one that ended without a token."""
        what = "had its first token" if ok else "left with no token"
        split = split_text(with_the_rest(prompt.spent, seconds))
        text = f"{what} after {seconds:.2f} s, against a {limit} of {limit_s:.2f} s: {split}"
        self._write(prompt.request, text, config)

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
            f" Others since the last such line: {left_out}." if left_out else "",
        )
