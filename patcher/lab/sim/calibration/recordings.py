"""Recorded runs of stock vLLM: a line for each run, or a line for each request of one run."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from patcher.errors import UserError
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.readers.fields import RowError, integer, show, token_count
from patcher.lab.workload.readers.json_rows import Row, json_rows
from patcher.lab.workload.readers.lines import Lines
from patcher.lab.workload.trace import Request, Trace

Metric = Literal["ttft", "tpot"]
METRICS: tuple[Metric, ...] = ("ttft", "tpot")

# Which request a step delays is chance, so requests are compared by the means of groups.
_GROUP = 10
_MAX_SECONDS = 1e11


@dataclass(frozen=True)
class Figure:
    """A measured statistic of some of a run's requests."""

    metric: Metric
    requests: range
    seconds: float
    statistic: Literal["mean", "p95"] = "mean"


@dataclass(frozen=True)
class Recording:
    trace: Trace
    budget: int
    sequences: int | None
    figures: list[Figure]
    at_client: bool  # Then the times include the front end's.
    seed: int | None = None


def read_recordings(
    path: Path, budget: int | None = None, sequences: int | None = None, trace: Trace | None = None
) -> list[Recording]:
    """The other arguments are for per-request files. `trace` says which prefixes are shared."""
    lines = Lines(path)
    runs: list[Recording] = []
    requests: list[_TimedRequest] = []
    at_client = False
    try:
        with closing(lines.read()) as text:
            for row in json_rows(text):
                if "arrivals_s" in row and not requests:
                    runs.append(_run(path.name, row))
                elif "queued_ts" in row and not (runs or at_client):
                    requests.append(_timed_request(row))
                elif "ttfts" in row and not (runs or requests):
                    requests, at_client = list(_benchmarked_requests(row)), True
                else:
                    raise RowError(
                        "expected arrivals_s on every line, or queued_ts on every line, "
                        "or one result of `vllm bench serve --save-detailed`"
                    )
    except RowError as error:
        raise UserError(f"{path}, line {lines.number}: {error}") from error
    if runs:
        if budget or sequences or trace:
            raise UserError(
                f"{path} states each run's own settings and requests; leave out "
                "--max-num-batched-tokens, --max-num-seqs and --trace"
            )
        return runs
    if not requests:
        raise UserError(f"{path} is empty")
    if budget is None:
        raise UserError(f"{path} does not say its token budget; pass --max-num-batched-tokens")
    return [replace(_one_run(path.name, requests, budget, sequences, trace), at_client=at_client)]


def _run(name: str, row: Row) -> Recording:
    arrivals = row["arrivals_s"]
    if not (isinstance(arrivals, list) and arrivals):
        raise RowError(f"arrivals_s: expected a list of seconds, found {show(arrivals)}")
    prompt, output = (
        _count(row, "configured_prompt_tokens"),
        _count(row, "configured_output_tokens", 2),
    )
    times = sorted(_seconds(value, "arrivals_s") for value in arrivals)
    everyone = range(len(times))
    figures = [Figure(metric, everyone, _duration(row, f"avg_{metric}")) for metric in METRICS]
    figures += [
        Figure(metric, everyone, _duration(row, f"p95_{metric}"), "p95")
        for metric in METRICS
        if row.get(f"p95_{metric}") is not None
    ]
    return Recording(
        _unshared_trace(name, [(time, prompt, output) for time in times]),
        _count(row, "max_num_batched_tokens"),
        _count(row, "max_num_seqs") if "max_num_seqs" in row else None,
        figures,
        at_client=True,
        seed=integer(row["seed"], "seed") if "seed" in row else None,
    )


@dataclass(frozen=True)
class _TimedRequest:
    queued_s: float
    prompt_tokens: int
    output_tokens: int
    seconds: dict[Metric, float]


def _timed_request(row: Row) -> _TimedRequest:
    keys = ("queued_ts", "first_token_ts", "last_token_ts")
    queued, first, last = (_seconds(row.get(key), key) for key in keys)
    if not queued < first <= last:
        raise RowError(f"expected {', '.join(keys)} in this order in time")
    output = _count(row, "output_toks")
    seconds: dict[Metric, float] = {"ttft": first - queued}
    if output > 1:
        if last == first:
            raise RowError(f"last_token_ts: {output} tokens cannot take no time")
        seconds["tpot"] = (last - first) / (output - 1)
    return _TimedRequest(queued, _count(row, "input_toks"), output, seconds)


def _benchmarked_requests(row: Row) -> Iterator[_TimedRequest]:
    """Those that did not fail."""
    keys = ("start_times", "input_lens", "output_lens", "ttfts", "itls", "errors")
    columns = [column for key in keys if isinstance(column := row.get(key), list)]
    if len(columns) < len(keys) or len(set(map(len, columns))) > 1:
        raise RowError(f"expected lists of one length in {', '.join(keys)}")
    for start, prompt, output, ttft, gaps, error in zip(*columns, strict=True):
        if not isinstance(gaps, list):
            raise RowError(f"itls: expected a list for each request, found {show(gaps)}")
        if not error:
            seconds: dict[Metric, float] = {"ttft": _duration({"ttfts": ttft}, "ttfts")}
            output = token_count(output, "output_lens")
            if output > 1 and (decoding := sum(_seconds(gap, "itls") for gap in gaps)):
                seconds["tpot"] = decoding / (output - 1)
            prompt = token_count(prompt, "input_lens")
            yield _TimedRequest(_seconds(start, "start_times"), prompt, output, seconds)


def _one_run(
    name: str, rows: list[_TimedRequest], budget: int, sequences: int | None, trace: Trace | None
) -> Recording:
    rows.sort(key=lambda row: row.queued_s)
    plain = _unshared_trace(name, [(r.queued_s, r.prompt_tokens, r.output_tokens) for r in rows])
    figures = []
    for start in range(0, len(rows), _GROUP):
        group = range(len(rows))[start : start + _GROUP]
        for metric in METRICS:
            if values := [rows[i].seconds[metric] for i in group if metric in rows[i].seconds]:
                figures.append(Figure(metric, group, sum(values) / len(values)))
    shared = _with_prefixes(plain, trace) if trace else plain
    return Recording(shared, budget, sequences, figures, at_client=False)


def _unshared_trace(name: str, requests: Sequence[tuple[float, int, int]]) -> Trace:
    tree, start = PrefixTree(), requests[0][0]
    made = [
        Request(str(number), time - start, prompt, output, 0, tree.extend(ROOT, prompt))
        for number, (time, prompt, output) in enumerate(requests)
    ]
    return Trace(name, "recording", made, tree)


def _with_prefixes(recorded: Trace, sent: Trace) -> Trace:
    if [r.prompt_tokens for r in recorded.requests] != [r.prompt_tokens for r in sent.requests]:
        raise UserError(
            f"{sent.name} is not the input of {recorded.name}: in order of arrival, their prompt "
            "lengths differ"
        )
    pairs = zip(recorded.requests, sent.requests, strict=True)
    requests = [ours._replace(prefix_node=theirs.prefix_node) for ours, theirs in pairs]
    return Trace(recorded.name, recorded.format, requests, sent.prefixes, sent.block_tokens)


def _count(row: Row, key: str, minimum: int = 1) -> int:
    return token_count(row.get(key), key, minimum)


def _seconds(value: object, key: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _MAX_SECONDS:
        return float(value)
    raise RowError(f"{key}: expected seconds, found {show(value)}")


def _duration(row: Row, key: str) -> float:
    if not (seconds := _seconds(row.get(key), key)):
        raise RowError(f"{key}: expected a time above 0")
    return seconds
