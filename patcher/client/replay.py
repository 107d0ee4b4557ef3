"""Send a trace at its recorded times, whether or not earlier requests have been answered."""

import asyncio
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from patcher.client.payloads import Payload
from patcher.client.server import Server
from patcher.results import RequestResult
from patcher.workload import Request, Trace

# Requests are encoded this long before they are due, so that a wave leaves on time.
_LEAD_S = 0.5


@dataclass
class Replay:
    results: list[RequestResult] = field(default_factory=list)  # Of the requests that were sent.
    send_lags_s: list[float] = field(default_factory=list)
    cut_short: int = 0  # Completed with fewer output tokens than the trace has.
    interrupted: bool = False


async def replay(
    trace: Trace,
    server: Server,
    payload_of: Callable[[Request], Payload],
    stop: asyncio.Event,
    on_result: Callable[[RequestResult], object] = lambda _: None,
) -> Replay:
    """Setting `stop` ends the run and keeps its results; requests in flight count as failed."""
    _raise_open_file_limit()
    run = Replay()
    start = time.perf_counter() + _LEAD_S

    def clock() -> float:
        return time.perf_counter() - start

    async def send(request: Request, payload: Payload) -> None:
        await asyncio.sleep(request.arrival_s - clock())
        # Latency counts from when the request was due: a late client cannot flatter a server.
        result = RequestResult(request.id, request.arrival_s, request.prompt_tokens)
        run.results.append(result)
        run.send_lags_s.append(max(clock() - request.arrival_s, 0))
        try:
            await server.stream(payload, result, clock)
        except asyncio.CancelledError:
            result.error, result.finish_s = "interrupted", clock()
            raise
        run.cut_short += not result.failed and result.output_tokens < request.output_tokens
        on_result(result)

    async def send_all() -> None:
        async with asyncio.TaskGroup() as requests:
            for request in trace.requests:
                await asyncio.sleep(request.arrival_s - _LEAD_S - clock())
                requests.create_task(send(request, payload_of(request)))

    sending, stopping = asyncio.create_task(send_all()), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([sending, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        run.interrupted = sending.cancel()
        with suppress(asyncio.CancelledError):
            await sending
    return run


def _raise_open_file_limit() -> None:
    """Each request in flight holds a socket, and an overloaded server has thousands."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
