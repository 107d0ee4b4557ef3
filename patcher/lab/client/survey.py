"""Which probes to send, sized to the server's speed and to the time allowed."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from patcher.errors import UserError
from patcher.lab.client.probes import WITNESS_TOKENS, Prober, Sample, batch_output_tokens

Probe = Callable[[], Awaitable[list[Sample]]]

PASSES = 3
SHORTEST_MODEL = 1024
_SHORT = 32
# 544 is just beyond the largest CUDA graph, and so shows the launch time.
_LENGTHS = (_SHORT, 128, 256, 512, 544, 1024, 2048, 4096, 8192, 16384, 32768)
# A pass is about seven times the longest prompt, and the next length takes up to four times longer.
_SHARE_BEFORE_DOUBLING = 1 / 24


async def survey(
    prober: Prober,
    longest_request: int,
    kv_tokens: int,
    seconds: float,
    on_probe: Callable[[], object] = lambda: None,
) -> list[Sample]:
    """Sends one probe at a time. At the deadline it cancels, and returns what it has."""
    if longest_request < SHORTEST_MODEL:
        raise UserError(f"the probes need a model length of at least {SHORTEST_MODEL:,} tokens")
    samples: list[Sample] = []
    took: dict[Probe, float] = {}
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds

    async def send(probe: Probe) -> list[Sample]:
        start = clock()
        found = await probe()
        took[probe] = clock() - start
        samples.extend(found)
        on_probe()
        return found

    try:
        async with asyncio.timeout(seconds):
            await prober.alone(_LENGTHS[2])  # A first request compiles and allocates.
            room = longest_request - WITNESS_TOKENS
            for longest in sorted({min(length, room) for length in _LENGTHS}):
                prefill, *_ = await send(partial(prober.alone, longest))
                if longest >= _LENGTHS[2] and prefill.seconds > seconds * _SHARE_BEFORE_DOUBLING:
                    break
            for probe in _shared_steps(prober, longest, longest_request, kv_tokens):
                await send(probe)
            for _ in range(PASSES - 1):
                for probe in reversed(took):
                    if clock() + took[probe] < deadline:
                        await send(probe)
    except TimeoutError:
        pass
    if not any(sample.kind == "decode" for sample in samples) or (
        len({sample.prompt for sample in samples if sample.kind == "prefill"}) < 3
    ):
        raise UserError(
            f"too few probes were answered token by token in {seconds:g} s; raise --seconds, "
            "and check that no proxy buffers the stream"
        )
    return samples


def _shared_steps(
    prober: Prober, longest: int, longest_request: int, kv_tokens: int
) -> list[Probe]:
    """Only those that fit well inside the KV cache, since a preemption would spoil them."""
    probes: list[Probe] = [
        partial(prober.beside_a_decode, prompt, context)
        for prompt, context in ((longest, _SHORT), (longest // 4, longest // 2))
        if prompt + context + WITNESS_TOKENS < kv_tokens * 0.9
    ]
    for count, prompt in ((8, _SHORT), (32, _SHORT), (8, max(_SHORT * 2, longest // 8))):
        length = prompt + batch_output_tokens(count, prompt)
        if length <= longest_request and count * length < kv_tokens * 0.9:
            probes.append(partial(prober.batch, count, prompt))
    return probes
