"""What the engine tells an API server that delays a response for it."""

from typing import Any

from ..engine.refusals import raised_targets
from ..verdict import ACCEPTED, decided_by


def on_arrival(scheduler: Any, request: Any) -> str | None:
    """None unless an API server waits to hear about this newly added request."""
    if decided_by(request) != request.request_id:
        return None
    guarded = scheduler.prefill_policy
    raised = guarded and guarded.call(lambda policy: raised_targets(policy, request))
    return " ".join([request.stop_reason or ACCEPTED, *(raised or ())])
