"""A trial's recording, cut into pairs of blocks and summed up for each figure."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.results.offered_load import first_come_seconds
from patcher.lab.results.record import FLEX_TIER, RequestResult
from patcher.lab.results.recorded import recorded_results
from patcher.lab.results.targets import ItlTargets, Targets, targets_of
from patcher.lab.workload.recording import as_trace
from patcher.lab.workload.recording_files import Event, Header, Recording
from patcher.lab.workload.recording_links import find_links
from patcher.lab.workload.tenants import by_tenant
from patcher.policy.recorder.layout import counted_part, gap_bin

with needs_analysis_extra("reading a trial"):
    import numpy as np
    from numpy.typing import NDArray

Values: TypeAlias = NDArray[np.float64]
_Measure = Callable[[RequestResult], float | None]
BINS = gap_bin(100_000.0)  # Over a day.


class Figure(NamedTuple):
    group: str  # all, short, long, flex, or "tenant NAME".
    metric: str
    statistic: str = "mean"


# Not results, but signs that one arm's state reaches into the other's blocks.
LATE_WAIT, LATE_TIME, KEPT_UP, LOST_CACHE = (
    Figure("check", name) for name in ("late_wait", "late_time", "kept_up", "lost_cache")
)
# Nor is this: how heavy the traffic was. See `first_come_seconds`.
LOAD = Figure("check", "load")


@dataclass
class Block:
    """Of all engines. Its times are seconds from the recording's first request."""

    start_s: float
    seconds: int
    is_stock: bool
    engines: set[str] = field(default_factory=set)
    gaps: Counter[int] = field(default_factory=Counter)
    # Those that arrived in its counted part.
    requests: list[RequestResult] = field(default_factory=list)
    is_counted: bool = False


@dataclass(frozen=True)
class Evidence:
    header: Header
    began: float  # The recording's first request, in seconds since 1970.
    blocks: list[Block]
    # By pair and arm, stock first: a sum and what to divide it by, or for a p99 a histogram.
    cells: dict[Figure, Values]
    events: list[tuple[Header, Event]]
    targets: Targets | None
    short_tokens: int
    # Pairs in which engines that had requests did not all run the same blocks.
    out_of_step: int
    has_other_trials: bool

    @property
    def policy(self) -> str:
        return str(self.header.knobs.get("prefill_policy", "the policy"))

    @property
    def counted(self) -> list[Block]:
        return [block for block in self.blocks if block.is_counted]

    @property
    def requests(self) -> list[RequestResult]:
        """Those that count."""
        return [request for block in self.counted for request in block.requests]

    @property
    def minutes(self) -> float:
        return sum(block.seconds for block in self.counted) / 60

    @property
    def last_events(self) -> list[Event]:
        """Each engine's last, the latest at the end."""
        last = {header.engine: event for header, event in self.events}
        return sorted(last.values(), key=lambda event: event.at)

    @property
    def minutes_left(self) -> int | None:
        """Of the last trial, or None if it has ended."""
        if not self.events or (last := self.last_events[-1]).trial != "started":
            return None
        since = [b for b in self.blocks if b.requests and self.began + b.start_s >= last.at]
        return max(0, int(last.minutes - sum(block.seconds for block in since) / 60))


def gather(recording: Recording, targets: Targets | None, short_tokens: int) -> Evidence:
    """Of the last trial, and of those before it with the same settings, as after a restart."""
    noted = [(e.at, own) for own, e in recording.events]
    noted += [(block.at, own) for own, block in recording.blocks]
    if not noted:
        raise UserError(
            f"{recording.name} holds no trial. Start the server with TRIAL_MINUTES, "
            "or name a second recording to compare this one with"
        )
    header = max(noted, key=lambda each: each[0])[1]
    if targets is None and (limits := _recorded_targets(header)) != (None, None):
        targets = ItlTargets(*limits)
    results = recorded_results(recording, as_trace(recording))
    blocks, pairs, out_of_step = _cut(recording, header, results)
    measures = dict(_figures([r for b in blocks for r in b.requests], targets, short_tokens))
    measures |= _checks(recording, results)
    cells = {
        figure: np.array([[measure(block) for block in pair] for pair in pairs], dtype=float)
        for figure, measure in measures.items()
    }
    return Evidence(
        header,
        recording.requests[0][1].arrival / 1e6,
        blocks,
        cells,
        [each for each in recording.events if each[0].knobs == header.knobs],
        targets,
        short_tokens,
        out_of_step,
        any(other.knobs != header.knobs for _, other in noted),
    )


def _recorded_targets(header: Header) -> tuple[float | None, float | None]:
    ttft, itl = (header.knobs.get(name) for name in ("target_ttft_ms", "target_itl_ms"))
    return float(ttft) if ttft else None, float(itl) if itl else None


def _cut(
    recording: Recording, header: Header, results: Sequence[RequestResult]
) -> tuple[list[Block], list[list[Block]], int]:
    """Every block, the pairs that count, and how many do not because engines disagreed."""
    began = recording.requests[0][1].arrival / 1e6
    by_pair: defaultdict[tuple[int, int], dict[int, Block]] = defaultdict(dict)
    for own, noted in recording.blocks:
        if own.knobs == header.knobs:
            pair = by_pair[noted.seconds, noted.at // (2 * noted.seconds)]
            block = pair.setdefault(noted.at, Block(noted.at - began, noted.seconds, noted.stock))
            block.engines.add(own.engine)
            block.gaps.update(dict(noted.gaps))
    arrivals_s = [result.arrival_s for result in results]
    blocks: list[Block] = []
    pairs, out_of_step = [], 0
    for pair in sorted(by_pair.values(), key=min):
        arms = sorted(pair.values(), key=lambda block: not block.is_stock)
        is_in_step = True
        for block in arms:
            first, last = (bisect_left(arrivals_s, t) for t in _counted(block))
            block.requests = list(results[first:last])
            is_in_step &= {own.engine for own, _ in recording.requests[first:last]} <= block.engines
        is_whole = [b.is_stock for b in arms if b.requests] == [True, False]
        out_of_step += is_whole and not is_in_step
        if is_whole and is_in_step:
            pairs.append(arms)
            arms[0].is_counted = arms[1].is_counted = True
        blocks += arms
    return sorted(blocks, key=lambda block: block.start_s), pairs, out_of_step


def _counted(block: Block) -> tuple[float, float]:
    return counted_part(block.start_s, block.seconds)


def _figures(
    requests: list[RequestResult], targets: Targets | None, short_tokens: int
) -> Iterator[tuple[Figure, Callable[[Block], object]]]:
    """Flex work waits by design, so it is only in a figure of its own and in its tenant's."""

    def among(belongs: Callable[[RequestResult], bool], measure: _Measure) -> _Measure:
        return lambda r: measure(r) if belongs(r) else None

    def is_usual(result: RequestResult) -> bool:
        return result.service_tier != FLEX_TIER

    def ttft_ms(result: RequestResult) -> float | None:
        return result.ttft_ms

    def is_good(result: RequestResult) -> float | None:
        return own.is_met(result) if (own := targets_of(result, targets)) else None

    groups: dict[str, Callable[[RequestResult], bool]] = {"all": is_usual}
    if len({r.prompt_tokens <= short_tokens for r in requests}) > 1:
        groups["short"] = lambda r: is_usual(r) and r.prompt_tokens <= short_tokens
        groups["long"] = lambda r: is_usual(r) and r.prompt_tokens > short_tokens
    for name, belongs in groups.items():
        yield Figure(name, "ttft_ms"), partial(_mean, among(belongs, ttft_ms))
        yield Figure(name, "ttft_ms", "p99"), partial(_histogram, among(belongs, ttft_ms))
    yield Figure("all", "tpot_ms"), partial(_mean, among(is_usual, lambda r: r.tpot_ms))
    yield Figure("all", "itl_ms", "p99"), lambda block: _binned(block.gaps)
    yield Figure("all", "request_ms"), partial(_mean, among(is_usual, request_ms))
    yield Figure("all", "requests_per_s"), _throughput
    yield Figure("all", "inside_targets"), partial(_mean, is_good)
    if any(r.failed for r in requests):
        yield Figure("all", "answered"), partial(_mean, lambda r: not r.failed)
    yield Figure("flex", "request_ms"), partial(_mean, among(lambda r: not is_usual(r), request_ms))
    for tenant, own in by_tenant(requests).items():
        belongs = partial(lambda ids, r: r.id in ids, {r.id for r in own})
        yield Figure(f"tenant {tenant}", "ttft_ms"), partial(_mean, among(belongs, ttft_ms))
        yield Figure(f"tenant {tenant}", "request_ms"), partial(_mean, among(belongs, request_ms))


def request_ms(result: RequestResult) -> float | None:
    return None if result.failed else 1000 * ((result.finish_s or 0.0) - result.arrival_s)


def _known(measure: _Measure, block: Block) -> list[float]:
    return [value for value in map(measure, block.requests) if value is not None]


def _mean(measure: _Measure, block: Block) -> tuple[float, float]:
    values = _known(measure, block)
    return sum(values), len(values)


def _histogram(measure: _Measure, block: Block) -> Values:
    return _binned(Counter(gap_bin(ms / 1000) for ms in _known(measure, block)))


def _binned(counts: Counter[int]) -> Values:
    bins = np.minimum(np.array(list(counts), dtype=int), BINS - 1)
    return np.bincount(bins, list(counts.values()), BINS).astype(float)


def _throughput(block: Block) -> tuple[float, float]:
    """By arrival: counting ends would credit an arm with the other's backlog."""
    first_s, last_s = _counted(block)
    return sum(not r.failed for r in block.requests), last_s - first_s


def _checks(
    recording: Recording, results: Sequence[RequestResult]
) -> dict[Figure, Callable[[Block], object]]:
    links = find_links(recording.requests)
    loads_s = first_come_seconds(recording)
    prefills = sorted((r.first_token_s, _computed(r)) for r in results if r.first_token_s)

    def late(block: Block, ends_s: Iterable[float | None]) -> tuple[float, float]:
        """Of the time to these ends, the part that came after the block."""
        spans = [(r.arrival_s, t) for r, t in zip(block.requests, ends_s, strict=True) if t]
        after_s = sum(max(0.0, t - block.start_s - block.seconds) for _, t in spans)
        return after_s, sum(t - arrival_s for arrival_s, t in spans)

    def arrived(block: Block) -> int:
        return sum(_computed(r) for r in block.requests if r.first_token_s)

    def kept_up(block: Block) -> tuple[float, float]:
        first, last = (bisect_left(prefills, (t, 0)) for t in _counted(block))
        return sum(tokens for _, tokens in prefills[first:last]), arrived(block)

    def lost_cache(block: Block) -> tuple[float, float]:
        """The tokens that sessions from before the block had to compute again."""
        lost = sum(
            max(0, link.shared_tokens - (r.cached_tokens or 0))
            for r in block.requests
            if r.first_token_s
            and results[(link := links[int(r.id)]).session].arrival_s < block.start_s
        )
        return lost, arrived(block)

    return {
        LATE_WAIT: lambda block: late(block, (r.first_token_s for r in block.requests)),
        LATE_TIME: lambda block: late(block, (r.finish_s for r in block.requests)),
        KEPT_UP: kept_up,
        LOST_CACHE: lost_cache,
        LOAD: partial(_mean, lambda r: loads_s[int(r.id)]),
    }


def _computed(result: RequestResult) -> int:
    return result.prompt_tokens - (result.cached_tokens or 0)
