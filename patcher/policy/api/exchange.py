"""One HTTP request that waits for a verdict, and the engine requests that it has become."""

import asyncio
import math
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from ..targets import FLEX_TIER, TIER
from ..verdict import retry_after_s
from .asks import TARGET_HEADERS

_TOO_BUSY = "The server is too busy to meet this request's target for the time to first token."
_TOO_LONG = (
    "This prompt is too long to meet its target for the time to first token, even with nothing "
    "ahead of it. Shorten it, or allow more time in the x-slo-ttft-ms header."
)


class Exchange:
    def __init__(self, undecided: dict[str, "Exchange"]) -> None:
        self.decided_by = ""
        self.decided = asyncio.Event()
        self.retry_after_s: float | None = None
        self.headers: dict[str, str] = {}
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
        outcome, *raised = verdict.split()
        self.retry_after_s = retry_after_s(outcome)
        for target, milliseconds in (each.split("=") for each in raised):
            self.headers[f"{TARGET_HEADERS[target][0]}-raised-to"] = milliseconds
        self.decided.set()
        if self.retry_after_s is not None:
            # As aborts they end quietly, and stay out of vLLM's latency histograms.
            aborted = output_processor.abort_requests(self._request_ids, internal=True)
            await engine_core.abort_requests_async(aborted)

    def refusal(self) -> JSONResponse:
        """Routers retry 429 and 503, and only 503 makes them turn away from this server."""
        seconds = self.retry_after_s or 0.0
        if math.isinf(seconds):
            return error_response(
                HTTPStatus.UNPROCESSABLE_ENTITY, "UnreachableTargetError", _TOO_LONG
            )
        if self._is_flex:
            status, text = HTTPStatus.TOO_MANY_REQUESTS, "The server has no room for flex requests."
        else:
            status, text = HTTPStatus.SERVICE_UNAVAILABLE, _TOO_BUSY
        response = error_response(status, "OverloadedError", text)
        response.headers["Retry-After"] = str(max(1, math.ceil(seconds)))
        return response


def error_response(status: int, kind: str, text: str, param: str | None = None) -> JSONResponse:
    """In a shape that both OpenAI's and Anthropic's clients read."""
    error = {"message": text, "type": kind, "param": param, "code": status}
    return JSONResponse({"type": "error", "error": error}, int(status))
