"""The engine's half of refusing a request: asks the policy."""

from typing import Any

from ..targets import asked, itl_target_s, ttft_target_s
from ..verdict import REFUSED, decided_by


def raised_targets(policy: Any, request: Any) -> list[str]:
    """`name=milliseconds` for each of the request's own targets that was below the floor."""
    own, config = asked(request), policy.planner.config
    targets = {
        "target_ttft_ms": (own.ttft_ms, ttft_target_s(request, config)),
        "target_itl_ms": (own.itl_ms, itl_target_s(own, config)),
    }
    return [f"{name}={s * 1000:.12g}" for name, (ms, s) in targets.items() if ms and s > ms / 1000]


class Verdicts:
    def __init__(self) -> None:
        self._last_refused: tuple[str, str] | None = None

    def refusal(self, policy: Any, request: Any) -> str | None:
        """The stop reason with which to refuse a new request, if any."""
        if not _may_be_refused(policy, request):
            return None
        first = decided_by(request)
        if first not in (None, request.request_id):
            last = self._last_refused
            return last[1] if last and last[0] == first else None
        if (seconds := policy.refusal(request)) is None:
            return None
        self._last_refused = (request.request_id, f"{REFUSED}{seconds:g}")
        return self._last_refused[1]


def _may_be_refused(policy: Any, request: Any) -> bool:
    # Another server has already computed this prompt, and keeps it until it is fetched.
    prefilled_elsewhere = policy.release.is_remote(request)
    return request.sampling_params is not None and not (request.resumable or prefilled_elsewhere)
