"""How long a step should take, and the largest chunk that fits such a step.

A step of n prompt tokens takes T(n). It keeps P prompts waiting for all of that, and D decodes for
what it adds to their own time, T(0). So each second of prompt work costs everyone

    cost(n) = (D * (T(n) - T(0)) + P * T(n)) / work(n)

The step gets the smallest n that costs little more than the cheapest. The allowances below were
chosen on the development seeds of `make regret`.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..step.reasons import Growth
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import Decodes
from .step_time import SAME, StepTimeModel, Work

# A step may cost this multiple of the cheapest if it is smaller, since answers then flow evenly.
_FOR_SMALL_STEPS = 1.1
# With nobody decoding a small step helps only the next arrival, and is worth just this share.
# Steps also aim this share under a target, to allow for noise.
MARGIN = 0.02
# Keeping the operator's ITL target is worth this multiple, until a prompt is late.
_FOR_THE_TARGET = 1.3
# A step may always take this multiple of the decodes' own time, as a reader would not notice.
_FREE_STEPS = 2
# Steps stop growing for a deadline once their overhead is this share, as little is left to gain.
_LEAST_OVERHEAD = 0.1
# Tokens. A smaller chunk costs more in bookkeeping than it does work.
_LEAST_CHUNK = 32
# Sizes are tried this factor apart. Beside decodes, none is over twice the largest yet timed.
_RATIO = 2**0.5


class Waiters(NamedTuple):
    """Those whose time a step takes."""

    # The decodes that the step computes, and the D and P of the formula.
    beside: Decodes
    decodes: int
    prompts: int
    # The tightest target among the decodes, and whether steps are filled up to it.
    target_s: float = math.inf
    fills: bool = False
    # The share of the time that the prompts need to meet their deadlines. Seldom asked for.
    urgency: Callable[[], float] = float
    # The prompt tokens that a step could take if time were no limit. As seldom asked for.
    tokens_in_hand: Callable[[], float] = lambda: math.inf


class Limit(NamedTuple):
    seconds: float
    # Why it is above the target, if it is.
    growth: Growth | None = None
    # Whether a chunk that does not fit gets nothing, even as the step's first.
    is_firm: bool = False


NO_TIME = Limit(-math.inf, is_firm=True)


class _Option(NamedTuple):
    """A size that a step could have."""

    seconds: float
    # What its prompt tokens would take in full steps.
    work_s: float


def step_limit(model: StepTimeModel, start: int, unit: int, budget: int, waiters: Waiters) -> Limit:
    """For chunks from `start`, in multiples of `unit`."""
    if not model.largest_prefill:
        return Limit(math.inf)
    decodes, graphs, launch_s = waiters.beside, model.graphs, model.launch.seconds
    fixed_s = model.besides_tokens(Work(decodes, chunks=1))
    per_token, per_pair = model.price

    def option(tokens: int, start: float = start) -> _Option:
        total, attention_s = decodes.tokens + tokens, per_pair * tokens * (start + tokens / 2)
        seconds = fixed_s + attention_s + model.for_tokens(graphs.round_up(total))
        least_s = launch_s if total > graphs.largest else 0.0
        return _Option(max(seconds, least_s), attention_s + per_token * tokens)

    def within(seconds: float, most: float) -> int:
        return int(min(model.most_tokens(Work(decodes), start, seconds), most)) // unit * unit

    # With a launch time, cost(n) is least where the largest graph is full, or the launch hidden.
    in_graph = (graphs.largest - decodes.tokens) // unit * unit
    edges: tuple[int, ...] = ()
    if launch_s:
        hiding = within(launch_s, budget)
        # A step that hides its launch is no option if fewer tokens than that are waiting.
        if in_graph < hiding and in_graph < (in_hand := waiters.tokens_in_hand()) < hiding:
            budget = int(in_hand)
        edges = in_graph, in_graph + unit, hiding
    sizes = {*_sizes(unit, budget), *(n for n in edges if _LEAST_CHUNK <= n <= budget)}
    if unit == 1:
        sizes = {min(graphs.round_up(decodes.tokens + n) - decodes.tokens, budget) for n in sizes}
    limit = _cheapest(model, list(map(option, sorted(sizes))), unit, waiters)

    # Time may be left beyond the largest graph, as under a target. It is used only if prompts are
    # read faster that way.
    in_graphs_s = launch_s / SAME**2
    if in_graph >= _LEAST_CHUNK and option(in_graph).seconds < in_graphs_s < limit.seconds:
        tokens = max(in_graph, within(SAME * limit.seconds, budget))
        average_in_graph = option(in_graph, start + (tokens - in_graph) / 2)
        if tokens / in_graph * average_in_graph.seconds <= option(tokens).seconds:
            return limit._replace(seconds=in_graphs_s)
    if launch_s <= limit.seconds < SAME * launch_s:
        # Aim a little past the launch: a step that ends with it teaches nothing about the device.
        most_s = math.inf if limit.growth else max(limit.seconds, (1 - MARGIN) * waiters.target_s)
        return limit._replace(seconds=min(SAME * launch_s, most_s))
    return limit


def _cheapest(model: StepTimeModel, sizes: list[_Option], unit: int, waiters: Waiters) -> Limit:
    decodes = waiters.beside
    alone_s = model.predict(Work(decodes)) if decodes.tokens else 0.0
    slowed, everyone = waiters.decodes * alone_s, waiters.decodes + waiters.prompts
    # T(n), work(n) and cost(n).
    options = [(s, work_s, (everyone * s - slowed) / work_s) for s, work_s in sizes]
    least = min([cost for _, _, cost in options])

    if not waiters.decodes:
        asked_s = waiters.target_s if waiters.target_s < math.inf else 0.0
        return Limit(max(asked_s, _shortest_s(options, (1 + MARGIN) * least, unit)))
    small_s = _shortest_s(options, _FOR_SMALL_STEPS * least, unit)
    needed_s = model.for_decodes(decodes)
    efficient_s = _first_s(options, 1 - _LEAST_OVERHEAD, needed_s)
    if not waiters.fills:
        usual_s = max(small_s, _FREE_STEPS * alone_s)
        if efficient_s > usual_s:
            usual_s = max(usual_s, min(efficient_s, _first_s(options, waiters.urgency(), 0.0)))
        if usual_s <= waiters.target_s:
            return Limit(usual_s)
    least_s, is_reachable = max(small_s, efficient_s), options[0][0] <= waiters.target_s
    if not (is_late := least_s > waiters.target_s and waiters.urgency() >= 1):
        # A target that the decodes alone miss is worth no more than any small step.
        is_hopeless = model.has_timed_decodes and alone_s > waiters.target_s
        worth = _FOR_SMALL_STEPS if is_hopeless else _FOR_THE_TARGET
        least_s = _shortest_s(options, worth * least, unit)
    if least_s <= waiters.target_s:
        return Limit((1 - MARGIN) * waiters.target_s)
    if not is_reachable:
        return Limit(least_s, Growth.UNREACHABLE)
    return Limit(least_s, Growth.WAIT if is_late else Growth.THROUGHPUT)


def least_size(chunk: Chunk) -> int:
    """A step's first prompt always advances, by a whole block or image if it must."""
    return min(chunk.usable, max(_LEAST_CHUNK, chunk.next_size()))


def size_chunk(
    model: StepTimeModel, chunk: Chunk, budget: int, work: Work, limit: Limit, waiters: Waiters
) -> int:
    """`work` is what the step has so far."""
    tokens = most = min(chunk.usable, budget)
    if waiters.beside.requests:
        trusted = int(_RATIO**2 * max(model.largest_prefill, 4 * _LEAST_CHUNK))
        tokens = min(tokens, trusted - work.prefill_tokens)
    if model.graphs.sizes and model.launch.is_due:
        # Measure the launch just beyond the largest graph, once steps inside it have been timed.
        beyond = _LEAST_CHUNK if model.has_evidence else 0
        tokens = min(tokens, model.graphs.largest + beyond - work.tokens)
    # A step may run a little longer if that ends a prompt, and so saves it a whole step.
    stretched_s = limit.seconds * (1 if limit.is_firm else SAME)
    if tokens < chunk.left or tokens > _most_tokens(model, chunk, work, stretched_s):
        fitting = _most_tokens(model, chunk, work, limit.seconds)
        tokens = max(0, round(min(tokens, fitting)))
    if work.prefill_tokens or limit.is_firm:
        return chunk.round_down(tokens) if tokens >= min(_LEAST_CHUNK, chunk.usable) else 0
    return chunk.round_down(min(most, max(tokens, least_size(chunk))))


def encoder_tokens(chunk: Chunk, tokens: int) -> int:
    """An image goes through its encoder whole, in the step that reaches its first token."""
    return sum([length for offset, length in _images(chunk) if offset < tokens])


def _shortest_s(options: list[tuple[float, float, float]], most: float, unit: int) -> float:
    """The shortest step that costs no more, between two options if chunks can end anywhere."""
    at = next(at for at, (_, _, cost) in enumerate(options) if cost <= most)
    (before_s, _, before), (seconds, _, cost) = options[at - 1], options[at]
    if not at or unit > 1:
        return seconds
    return seconds - (seconds - before_s) * (most - cost) / (before - cost)


def _first_s(options: list[tuple[float, float, float]], share: float, besides_s: float) -> float:
    """The shortest step in which (prompt work + besides_s) / T(n) reaches `share`."""
    fitting = (seconds for seconds, work_s, _ in options if work_s + besides_s >= share * seconds)
    return next(fitting, options[-1][0])


def _sizes(unit: int, budget: int) -> Iterator[int]:
    tokens = _LEAST_CHUNK
    while (tokens := tokens + -tokens % unit) < budget:
        yield tokens
        tokens = int(tokens * _RATIO)
    yield budget


def _most_tokens(model: StepTimeModel, chunk: Chunk, work: Work, seconds: float) -> float:
    tokens, encoded = model.most_tokens(work, chunk.start, seconds), 0
    for offset, length in _images(chunk):
        if tokens <= offset:
            break
        encoded += length
        tokens = max(offset, model.most_tokens(work, chunk.start, seconds, encoded))
    return tokens


def _images(chunk: Chunk) -> list[tuple[int, int]]:
    """Those still ahead: how far from the chunk's start, and how long."""
    positions = [feature.mm_position for feature in chunk.request.mm_features]
    return [(at.offset - chunk.start, at.length) for at in positions if at.offset >= chunk.start]
