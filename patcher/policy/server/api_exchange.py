"""One HTTP request that may be refused, and the engine requests that it has become."""

import asyncio
import math
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from ..features.targets import FLEX_TIER, TIER
from .api_verdict import retry_after_s

_RETRY_WHEN_NO_WAIT_HELPS_S = 1


class Exchange:
    def __init__(self, undecided: dict[str, "Exchange"]) -> None:
        self.decided_by = ""
        self.decided = asyncio.Event()
        self.retry_after_s: float | None = None
        self._undecided = undecided
        self._request_ids: list[str] = []
        self._is_flex = False

    def join(self, request: Any) -> str:
        """Takes an engine request, and returns the id of the one that decides for it."""
        name, params = request.request_id, request.sampling_params
        if not self.decided.is_set():
            self._request_ids.append(name)
            if not self.decided_by:
                # vLLM numbers the choices of a request in front of its id.
                self.decided_by = f"0_{name}" if params.n > 1 else name
                self._is_flex = (params.extra_args or {}).get(TIER) == FLEX_TIER
                self._undecided[self.decided_by] = self
        return self.decided_by

    async def settle(self, verdict: str, output_processor: Any, engine_core: Any) -> None:
        self.retry_after_s = retry_after_s(verdict)
        self.decided.set()
        if self.retry_after_s is not None:
            # As aborts they end quietly, and stay out of vLLM's latency histograms.
            aborted = output_processor.abort_requests(self._request_ids, internal=True)
            await engine_core.abort_requests_async(aborted)

    def refusal(self) -> JSONResponse:
        """Routers retry both statuses, but only 503 makes them turn away from this server."""
        seconds, status = self.retry_after_s or 0.0, HTTPStatus.TOO_MANY_REQUESTS
        if math.isinf(seconds):
            seconds = _RETRY_WHEN_NO_WAIT_HELPS_S
            text = "This prompt is too long to meet its target for the time to first token."
        elif self._is_flex:
            text = "The server has no room for flex requests."
        else:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            text = (
                "The server is too busy to meet this request's target for the time to first token."
            )
        error = {"message": text, "type": "OverloadedError", "param": None, "code": status.value}
        headers = {"Retry-After": str(max(1, math.ceil(seconds)))}
        return JSONResponse({"error": error}, status.value, headers)
