"""Single measurements of an idle server, each of which shows a part of its cost model."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median
from typing import Literal

from patcher.errors import UserError
from patcher.lab.client.payloads import Payload, token_payload
from patcher.lab.client.server import Server
from patcher.lab.results import RequestResult

DECODE_TOKENS = 16
# Enough to outlast any prompt that is sent beside it. It is cancelled, not waited for.
WITNESS_TOKENS = 256
# Chunks of the smallest budget that calibration considers.
SMALLEST_BUDGET = 256
_FEWEST_GAPS = 4


@dataclass(frozen=True)
class Sample:
    """`prefill`: the TTFT of a prompt alone. `decode`: a step of `batch` requests at `context`.

    `beside`: the TTFT of a prompt beside one decode at `context`. `stall`: that decode's longest
    wait meanwhile.
    """

    kind: Literal["prefill", "decode", "beside", "stall"]
    seconds: float
    prompt: int = 0
    context: int = 0
    batch: int = 1


class Prober:
    def __init__(self, server: Server, model: str, token_range: range) -> None:
        self._server, self._model, self._token_range = server, model, token_range
        self._random = random.Random()  # Unseeded, so that no earlier run has warmed the cache.

    async def alone(self, prompt: int) -> list[Sample]:
        result = _blank(prompt)
        await self._send(self._payload(prompt, DECODE_TOKENS), result)
        return [Sample("prefill", _ttft_s(result), prompt), *_decode_samples([result])]

    async def batch(self, count: int, prompt: int) -> list[Sample]:
        # The first requests decode while the last are still being prefilled or even sent.
        output = batch_output_tokens(count, prompt)
        payloads = [self._payload(prompt, output) for _ in range(count)]
        results = [_blank(prompt) for _ in payloads]
        tasks = [
            asyncio.create_task(self._send(*each)) for each in zip(payloads, results, strict=True)
        ]
        try:
            await _until(tasks, lambda: all(r.output_tokens >= DECODE_TOKENS for r in results))
        finally:
            await _cancel(tasks)
        return _decode_samples(results)

    async def beside_a_decode(self, prompt: int, context: int) -> list[Sample]:
        witness, result = _blank(context), _blank(prompt)
        payload = self._payload(prompt, 1)
        tasks = [asyncio.create_task(self._send(self._payload(context, WITNESS_TOKENS), witness))]
        try:
            await _until(tasks, lambda: witness.output_tokens >= _FEWEST_GAPS)
            await self._send(payload, result)
            seen = witness.output_tokens  # Its token of the last step may not be here yet.
            await _until(tasks, lambda: witness.output_tokens >= seen + 2)
        finally:
            await _cancel(tasks)
        if witness.output_tokens < seen + 2:
            return []  # It ended first, so the two did not share their steps.
        stall = max(witness.gaps_s[_FEWEST_GAPS - 1 :], default=0)
        samples = [Sample("beside", _ttft_s(result), prompt, context)]
        return samples + [Sample("stall", stall, prompt, context)] * (stall > 0)

    def _payload(self, prompt: int, output: int) -> Payload:
        return token_payload(self._model, self._random.choices(self._token_range, k=prompt), output)

    async def _send(self, payload: Payload, result: RequestResult) -> None:
        clock = asyncio.get_running_loop().time
        result.arrival_s = clock()
        await self._server.stream(payload, result, clock)
        if result.error:
            raise UserError(f"a probe of {result.prompt_tokens:,} tokens failed: {result.error}")
        if result.cached_tokens:
            raise UserError("a probe hit the prefix cache; widen --token-range")


def batch_output_tokens(count: int, prompt: int) -> int:
    return 4 * DECODE_TOKENS + count * prompt // SMALLEST_BUDGET


def _blank(prompt: int) -> RequestResult:
    return RequestResult("probe", 0, prompt)


def _ttft_s(result: RequestResult) -> float:
    assert result.first_token_s is not None
    return result.first_token_s - result.arrival_s


async def _until(tasks: list[asyncio.Task[None]], reached: Callable[[], bool]) -> None:
    """Also returns when a request ends, and raises what it raised."""
    while not reached():
        done, _ = await asyncio.wait(tasks, timeout=0.005, return_when=asyncio.FIRST_COMPLETED)
        if done:
            await asyncio.gather(*done)
            return


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    """Closing the connection makes vLLM drop the request."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _decode_samples(results: list[RequestResult]) -> list[Sample]:
    """The step time while every request was decoding; nothing if the server never ran them all."""
    streams = [
        list(accumulate(result.gaps_s, initial=result.first_token_s))
        for result in results
        if result.first_token_s is not None
    ]
    if len(streams) < len(results):
        return []
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    steps = []
    for result, times in zip(results, streams, strict=True):
        gaps = [b - a for a, b in pairwise(times) if start < a and b <= end]
        if len(gaps) >= _FEWEST_GAPS and median(gaps):
            # A server may put several tokens in one event.
            steps.append(median(gaps) * max(1, len(times) - 1) / max(1, result.output_tokens - 1))
    if not steps:
        return []
    context = results[0].prompt_tokens + DECODE_TOKENS // 2
    return [Sample("decode", median(steps), context=context, batch=len(results))]
