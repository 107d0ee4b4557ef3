"""A workload from a rate and lengths, for someone who has no log."""

import random
import re

from patcher.errors import UserError
from patcher.lab.workload.limits import MAX_GENERATED_REQUESTS
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.readers.fields import RowError, duration, integer, show, token_count
from patcher.lab.workload.readers.rows import labels
from patcher.lab.workload.trace import Request, Trace

PREFIX = "poisson:"
EXAMPLE = f"{PREFIX}rate=2,prompt=200-6000,output=200"
_KEYS = (
    *("rate", "prompt", "output", "requests", "shared", "priority"),
    *("service_tier", "target_ttft_ms", "target_itl_ms", "tenant"),
)


def generate(recipe: str, seed: int) -> Trace:
    """Streams that are joined by + arrive side by side."""
    rng, tree = random.Random(seed), PrefixTree()
    requests: list[Request] = []
    try:
        for stream in re.split(rf"\+(?:{PREFIX})?", recipe.removeprefix(PREFIX)):
            requests += _stream(_settings(stream), len(requests), rng, tree)
    except RowError as error:
        raise UserError(f"{show(recipe)}: {error}. An example: {EXAMPLE}") from error
    requests.sort(key=lambda request: request.arrival_s)
    return Trace(recipe, "generated", requests, tree, block_tokens=1, synthetic=True)


def _settings(stream: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for pair in stream.split(","):
        key, _, value = map(str.strip, pair.partition("="))
        if key not in _KEYS or key in settings or not value:
            raise RowError(f"expected KEY=VALUE, once each of {', '.join(_KEYS)}; not {show(pair)}")
        settings[key] = value
    return settings


def _stream(
    settings: dict[str, str], first: int, rng: random.Random, tree: PrefixTree
) -> list[Request]:
    if (rate := duration(settings, "rate")) < 1e-6:
        raise RowError("rate: expected requests a second, above 0")
    count = integer(settings.get("requests", 400), "requests")
    if not 1 <= count <= MAX_GENERATED_REQUESTS - first:
        raise RowError(f"requests: expected 1 to {MAX_GENERATED_REQUESTS:,} in all")
    prompts, outputs = _lengths(settings, "prompt"), _lengths(settings, "output")
    shared = tree.extend(ROOT, token_count(settings.get("shared", 0), "shared", minimum=0))
    if tree.end[shared] > prompts[0]:
        raise RowError("shared: it is part of each prompt, and so cannot exceed the shortest")
    priority, extras = integer(settings.get("priority", 0), "priority"), labels(settings)
    requests, arrival_s = [], 0.0
    for number in range(first, first + count):
        length, output = rng.choice(prompts), rng.choice(outputs)
        node = tree.extend(shared, length)
        requests.append(Request(str(number), arrival_s, length, output, priority, node, **extras))
        arrival_s = round(arrival_s + rng.expovariate(rate), 6)
    return requests


def _lengths(settings: dict[str, str], key: str) -> range:
    low, _, high = settings.get(key, "").partition("-")
    lengths = range(token_count(low, key), token_count(high or low, key) + 1)
    if not lengths:
        raise RowError(f"{key}: write the shorter length first")
    return lengths
