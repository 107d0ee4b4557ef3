"""Send a trace to a server, each request when it is due."""

import asyncio
import resource
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from patcher.lab.client.payloads import Payload
from patcher.lab.client.server import Server
from patcher.lab.results import RequestResult
from patcher.lab.workload import Request, Sender, Trace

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
    """Setting `stop` ends the run and keeps its results; requests in flight count as failed.

    At the trace's time limit they are cut off instead, and their wait so far counts.
    """
    _raise_open_file_limit()
    run, sender, one_ended = Replay(), Sender(trace), asyncio.Event()
    turns = Counter(request.session for request in trace.requests)
    start = time.perf_counter() + _LEAD_S

    def clock() -> float:
        return time.perf_counter() - start

    async def send(request: Request, payload: Payload) -> None:
        await asyncio.sleep(request.arrival_s - clock())
        # Latency counts from when the request was due: a late client cannot flatter a server.
        result = RequestResult.of(request, turns[request.session])
        run.results.append(result)
        run.send_lags_s.append(max(clock() - request.arrival_s, 0))
        try:
            await server.stream(payload, result, clock)
        except asyncio.CancelledError:
            if stop.is_set():
                result.error, result.finish_s = "interrupted", clock()
            else:
                result.cut_off_s = clock()
            raise
        run.cut_short += not result.failed and result.output_tokens < request.output_tokens
        sender.ended(request.id, clock())
        one_ended.set()
        on_result(result)

    async def send_all() -> None:
        async with asyncio.TaskGroup() as requests:
            while not sender.done:
                one_ended.clear()
                for request in sender.take(clock() + _LEAD_S):
                    requests.create_task(send(request, payload_of(request)))
                    await asyncio.sleep(0)  # Encoding a wave must not hold up the streams.
                next_s = sender.next_s
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        None if next_s is None else next_s - _LEAD_S - clock()
                    ):
                        await one_ended.wait()

    sending, stopping = asyncio.create_task(send_all()), asyncio.create_task(stop.wait())
    limit_s = None if trace.time_limit_s is None else trace.time_limit_s - clock()
    try:
        await asyncio.wait(
            [sending, stopping], timeout=limit_s, return_when=asyncio.FIRST_COMPLETED
        )
    finally:
        stopping.cancel()
        run.interrupted = sending.cancel() and stop.is_set()
        with suppress(asyncio.CancelledError):
            await sending
    return run


def _raise_open_file_limit() -> None:
    """Each request in flight holds a socket, and an overloaded server has thousands."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
