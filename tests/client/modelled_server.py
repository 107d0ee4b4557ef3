"""A loopback server whose steps follow a known cost model, in an event loop with no real waits."""

import asyncio
import selectors
import socket
from dataclasses import dataclass, field

from aiohttp import web

from patcher.policy.vllm_view.graphs import Graphs
from tests.client.conftest import open_stream, token

GRAPHS = Graphs((1, 2, 4, *range(8, 513, 8)), 512)


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        events = super().select(None if timeout is None else 0)
        if not events:
            self.now += timeout
        return events


class SkippingLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer when no socket is ready, so the host's speed plays no part."""

    def __init__(self):
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now


@dataclass(eq=False)
class _Sequence:
    prompt: int
    left: int
    computed: int = 0
    tokens: asyncio.Queue = field(default_factory=asyncio.Queue)


class ModelledServer:
    def __init__(self, cost, budget, length=8192, kv_tokens=200_000, sequences=256, noise=None):
        self.cost, self.budget, self.length, self.sequences = cost, budget, length, sequences
        self.noise = noise or (lambda: 1)
        self.cache = {
            "block_size": 16,
            "num_gpu_blocks": kv_tokens // 16,
            "mamba_block_size": None,
            "enable_prefix_caching": True,
        }
        self.has_metrics, self.busy, self.status = True, 0, 200
        self.prompts, self.running, self.elapsed_s = [], [], 0
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"

    def run(self, client):
        """Stands in for `asyncio.run`."""
        with asyncio.Runner(loop_factory=SkippingLoop) as runner:
            return runner.run(self._serve(client))

    async def _serve(self, client):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/v1/completions", self._complete)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.SockSite(runner, self.socket).start()
        self._has_work = asyncio.Event()
        engine = asyncio.create_task(self._engine())
        try:
            return await client
        finally:
            self.elapsed_s = asyncio.get_running_loop().time()
            engine.cancel()
            await runner.cleanup()

    async def _models(self, request):
        return web.json_response({"data": [{"id": "served", "max_model_len": self.length}]})

    async def _metrics(self, request):
        if not self.has_metrics:
            raise web.HTTPNotFound
        labels = ",".join(f'{name}="{value}"' for name, value in self.cache.items())
        gauges = f"vllm:cache_config_info{{{labels}}} 1.0\nvllm:num_requests_running {self.busy}\n"
        return web.Response(text=gauges)

    async def _complete(self, request):
        body = await request.json()
        self.prompts.append(body["prompt"])
        sequence = _Sequence(len(body["prompt"]), body["max_tokens"])
        if self.status != 200 or sequence.prompt + sequence.left > self.length:
            return web.json_response({"error": "refused"}, status=max(self.status, 400))
        await asyncio.sleep(self.cost.request_latency_ms / 1e3)
        response = await open_stream(request)
        self.running.append(sequence)
        self._has_work.set()
        try:
            while await sequence.tokens.get():
                await response.write(token())
            await response.write(token(finish_reason="length"))
        finally:
            self.running.remove(sequence)
        return response

    async def _engine(self):
        while True:
            step, budget = {}, self.budget
            for sequence in [each for each in self.running if each.left][: self.sequences]:
                if tokens := min(budget, max(1, sequence.prompt - sequence.computed)):
                    step[sequence], budget = tokens, budget - tokens
            if not step:
                self._has_work.clear()
                await self._has_work.wait()
                continue
            seconds = self.cost.whole_step_seconds(
                list(step.values()), [each.computed for each in step], GRAPHS
            )
            await asyncio.sleep(seconds * self.noise())
            for sequence, tokens in step.items():
                sequence.computed += tokens
                if sequence.computed >= sequence.prompt:
                    sequence.left -= 1
                    sequence.tokens.put_nowait(sequence.left)
