"""How heavy the traffic was when each request came, judged from the traffic alone."""

from patcher.extras import needs_analysis_extra
from patcher.lab.workload.recording_files import Recording

with needs_analysis_extra("reading a trial"):
    import numpy as np
    from scipy.optimize import nnls


def first_come_seconds(recording: Recording) -> list[float]:
    """Each request's TTFT, had its engine done each one's work whole, in order of arrival.

    No arm has a say in it, so it tells which of them drew the heavier blocks.
    """
    per_token, per_pair, per_read = _prices(recording)
    free_s: dict[str, float] = {}
    seconds = []
    for header, row in recording.requests:
        arrival_s, cached, output = row.arrival / 1e6, row.cached_tokens, row.output_tokens
        tokens, pairs = _work([(max(1, row.prompt_tokens - cached), cached)])
        start_s = max(arrival_s, free_s.get(header.engine, 0.0))
        first_token_s = start_s + per_token * tokens + per_pair * pairs
        seconds.append(first_token_s - arrival_s)
        context = row.prompt_tokens + output / 2
        free_s[header.engine] = first_token_s + output * (per_token + per_read * context)
    return seconds


def _prices(recording: Recording) -> list[float]:
    """Of a token, a query-key pair, and a decode's read of one token. Zero without steps."""
    if not (steps := [step for _, run in recording.step_runs for step in run]):
        return [0.0] * 3
    work = np.array([(1, *_work(step.chunks), step.decode_context) for step in steps], dtype=float)
    scale = np.maximum(work.max(axis=0), 1)
    fitted, _ = nnls(work / scale, [step.microseconds / 1e6 for step in steps])
    return list(map(float, fitted / scale))[1:]


def _work(chunks: list[tuple[int, int]]) -> tuple[float, float]:
    return sum(new for new, _ in chunks), sum(new * (old + new / 2) for new, old in chunks)
