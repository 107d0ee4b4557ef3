"""The API server's half of refusing a request: no response starts before the engine's verdict.

vLLM sends a stream's status line before it gives the engine the request, so a middleware
delays it. The verdict leaves the engine before the first token can, so no token waits for it.
"""

import asyncio
from contextvars import ContextVar
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...api.asks import TARGET_HEADERS
from ...api.exchange import Exchange
from ..faults import Faults
from . import reader

current: ContextVar[Exchange | None] = ContextVar("prefill_exchange", default=None)
# By the id of the engine request that decides.
undecided: dict[str, Exchange] = {}


class Gate:
    def __init__(self, app: ASGIApp, may_refuse: bool, faults: Faults) -> None:
        self._app = app
        self._may_refuse = may_refuse
        self._faults = faults

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = None
        # Only the engine knows the floors in force.
        has_own_target = not TARGET_HEADERS.keys().isdisjoint(reader.current.get() or ())
        try:
            if self._may_refuse or has_own_target:
                exchange = Exchange(undecided)
        except Exception as error:
            self._faults.note("front_end", error)
        token = current.set(exchange)
        try:
            if exchange and scope.get("method") == "POST":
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
        unsent: list[Message] = []
        releasing: asyncio.Task[None] | None = None

        async def pass_on(message: Message) -> None:
            if message["type"] == "http.response.start" and exchange.headers:
                MutableHeaders(scope=message).update(exchange.headers)
            await send(message)

        async def release() -> None:
            await exchange.decided.wait()
            if exchange.retry_after_s is not None:
                await self._refusal(exchange)(scope, receive, pass_on)
                return
            for message in unsent:
                await pass_on(message)

        async def send_or_keep(message: Message) -> None:
            nonlocal releasing
            # No sooner, or vLLM would take the finished refusal for a client that hung up.
            releasing = releasing or asyncio.create_task(release())
            if not exchange.decided.is_set():
                unsent.append(message)
                return
            if not releasing.done():
                await asyncio.shield(releasing)
            if exchange.retry_after_s is None:
                await pass_on(message)

        try:
            await self._app(scope, receive, send_or_keep)
        except Exception:
            # Some routes raise when their request is aborted, as a refused one is.
            if exchange.retry_after_s is None:
                raise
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
