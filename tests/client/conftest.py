"""A small OpenAI-compatible server on loopback, whose answers each test scripts."""

import asyncio
import json
import threading
import time

import pytest
from aiohttp import web


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def token(text="a", finish_reason=None):
    return event(choices=[{"text": text, "finish_reason": finish_reason}])


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


async def complete(request, body):
    response = await open_stream(request)
    await response.write(token() * (body["max_tokens"] - 1) + token(finish_reason="length"))
    await response.write(b"data: [DONE]\n\n")
    return response


class FakeServer:
    def __init__(self):
        self.answer = complete
        self.api_key = None
        self.received = []
        self.times = []
        self.headers = []

    async def handle(self, request):
        given = request.headers.get("Authorization")
        if self.api_key and given != f"Bearer {self.api_key}":
            return web.json_response({"error": f"refused {given}"}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "served"}]})
        body = await request.json()
        self.received.append((request.path, body))
        self.headers.append(request.headers)
        self.times.append(time.perf_counter())
        return await self.answer(request, body)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    fake, app, loop = FakeServer(), web.Application(), asyncio.new_event_loop()
    app.router.add_route("*", "/v1/{path:.*}", fake.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start())
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield fake
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
