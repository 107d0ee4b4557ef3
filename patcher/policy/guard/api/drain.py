"""Lets a server that is told to stop finish its requests, and send new ones elsewhere.

vLLM stops its engine first and goes on accepting, so /health says 200 while new requests fail.
A stream then fails after its status line, which no router retries.
"""

import logging
import threading
import time
from functools import wraps
from http import HTTPStatus
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from ...api.exchange import error_response
from ..faults import Method

_PROBES = ("/health", "/ping")
# How often a stopping server looks whether its requests have ended.
_POLL_S = 0.05


class Drain:
    """Middleware. Its state is the process's, as a signal stops the whole process."""

    has_begun = False
    open_requests = 0

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope.get("method") == "POST"
        # Counted before the flag is read, since the thread that stops the server does the reverse.
        Drain.open_requests += is_work
        try:
            if Drain.has_begun and (is_work or scope.get("path", "").endswith(_PROBES)):
                refusal = error_response(
                    HTTPStatus.SERVICE_UNAVAILABLE, "OverloadedError", "The server is stopping."
                )
                await refusal(scope, receive, send)
            else:
                await self._app(scope, receive, send)
        finally:
            Drain.open_requests -= is_work


def _is_not_the_engines_end(record: logging.LogRecord) -> bool:
    """vLLM cancels its output handler just after it stops the engine, from another thread.

    If the handler wakes in between, older releases log an orderly stop as a crash.
    """
    error = record.exc_info and record.exc_info[1]
    return type(error).__name__ != "EngineDeadError"


def before_shutdown(method: Method) -> Method:
    @wraps(method)
    def drained(engine_client: Any, timeout: float | None = None) -> Any:
        # A signal's call comes on another thread. On the event loop's, no request could finish.
        if timeout and threading.current_thread() is not threading.main_thread():
            Drain.has_begun = True
            deadline = time.monotonic() + timeout
            while Drain.open_requests and time.monotonic() < deadline:
                time.sleep(_POLL_S)
            timeout = max(0.0, deadline - time.monotonic())
            if not Drain.open_requests:
                logging.getLogger(method.__module__).addFilter(_is_not_the_engines_end)
        return method(engine_client, timeout=timeout)

    return drained
