"""The API server's half of refusing a request: no response starts before the engine's verdict.

vLLM sends a stream's status line before it gives the engine the request, so a middleware holds
it back. The verdict leaves the engine before the first token can, so no token waits for it.
"""

import asyncio
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..server.api_exchange import Exchange
from .faults import Faults

# Requests on other routes are never refused.
_ROUTES = ("/completions", "/responses", "/messages", "/invocations")

current: ContextVar[Exchange | None] = ContextVar("prefill_exchange", default=None)
# By the id of the engine request that decides.
undecided: dict[str, Exchange] = {}


def install(app: Any, faults: Faults) -> None:
    # Innermost, so that vLLM's other middleware and its HTTP metrics see the real status.
    app.user_middleware.append(Middleware(_Gate, faults))


class _Gate:
    def __init__(self, app: ASGIApp, faults: Faults) -> None:
        self._app = app
        self._faults = faults

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = None
        try:
            exchange = Exchange(undecided)
        except Exception as error:
            self._faults.note("front_end", error)
        token = current.set(exchange)
        try:
            if exchange and scope.get("method") == "POST" and scope["path"].endswith(_ROUTES):
                await self._answer_once_decided(exchange, scope, receive, send)
            else:
                if exchange:
                    exchange.decided.set()
                await self._app(scope, receive, send)
        finally:
            current.reset(token)

    async def _answer_once_decided(
        self, exchange: Exchange, scope: Scope, receive: Receive, send: Send
    ) -> None:
        held: list[Message] = []
        releasing: asyncio.Task[None] | None = None

        async def release() -> None:
            await exchange.decided.wait()
            if exchange.retry_after_s is not None:
                await self._refusal(exchange)(scope, receive, send)
                return
            for message in held:
                await send(message)

        async def send_or_hold(message: Message) -> None:
            nonlocal releasing
            # No sooner, or vLLM would take the finished refusal for a client that hung up.
            releasing = releasing or asyncio.create_task(release())
            if not exchange.decided.is_set():
                held.append(message)
                return
            if not releasing.done():
                await asyncio.shield(releasing)
            if exchange.retry_after_s is None:
                await send(message)

        try:
            await self._app(scope, receive, send_or_hold)
        finally:
            # An invalid request ends without a verdict, as does one to a stopping engine.
            undecided.pop(exchange.decided_by, None)
            exchange.decided.set()
            await (releasing or release())

    def _refusal(self, exchange: Exchange) -> Response:
        try:
            return exchange.refusal()
        except Exception as error:
            self._faults.note("front_end", error)
            return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)
