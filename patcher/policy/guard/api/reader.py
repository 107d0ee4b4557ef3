"""Carries what an HTTP request asks for to every engine request that it becomes, on any route."""

from collections import deque
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...api.asks import Asks, BadValue, read_asks
from ...api.exchange import error_response
from ...values import TENANT
from ..faults import Faults

current: ContextVar[Asks | None] = ContextVar("prefill_asks", default=None)


def stamp(params: Any, has_tenants: bool) -> None:
    """Drops a tenant that the body names even when no header could be read."""
    if given := getattr(params, "extra_args", None):
        params.extra_args = {k: v for k, v in given.items() if not (has_tenants and k == TENANT)}
    # Pooling parameters have no place for these.
    if (asks := current.get()) and hasattr(params, "extra_args"):
        params.extra_args = (params.extra_args or {}) | asks


class Reader:
    def __init__(
        self, app: ASGIApp, tenant_header: str | None, reads_bodies: bool, faults: Faults
    ) -> None:
        self._app = app
        self._tenant_header = tenant_header
        self._reads_bodies = reads_bodies
        self._faults = faults

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket" and scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        headers, unread = Headers(scope=scope), deque[Message]()
        is_json = scope["type"] == "http" and "json" in headers.get("content-type", "").lower()
        if is_json and self._reads_bodies:
            while not unread or unread[-1].get("more_body"):
                unread.append(await receive())

        async def receive_again() -> Message:
            return unread.popleft() if unread else await receive()

        asks = self._read(headers, b"".join(message.get("body", b"") for message in unread))
        if isinstance(asks, Response):
            return await asks(scope, receive_again, send)
        token = current.set(asks)
        try:
            await self._app(scope, receive_again, send)
        finally:
            current.reset(token)

    def _read(self, headers: Headers, body: bytes) -> Asks | Response:
        try:
            try:
                return read_asks(headers, body, self._tenant_header)
            except BadValue as bad:
                return error_response(HTTPStatus.BAD_REQUEST, "BadRequestError", str(bad), bad.name)
        except Exception as error:
            self._faults.note("front_end", error)
            return {}
