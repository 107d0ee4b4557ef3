"""How the engine tells the API server whether it has accepted a request.

One HTTP request can become several engine requests: choices, prompts, turns with a tool.
The API server names the first in each one's `extra_args`, and that one decides for all.
"""

from typing import Any

from .targets import extra_args_of

DECIDED_BY = "prefill_decided_by"
ACCEPTED = "accepted"
REFUSED = "overloaded:"


def retry_after_s(stop_reason: object) -> float | None:
    """For a refused request's stop reason, the seconds to wait. Infinite if no wait helps."""
    if isinstance(stop_reason, str) and stop_reason.startswith(REFUSED):
        return float(stop_reason.removeprefix(REFUSED))
    return None


def decided_by(request: Any) -> object:
    return extra_args_of(request).get(DECIDED_BY)
