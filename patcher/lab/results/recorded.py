"""What a server measured of its own requests."""

from itertools import chain, repeat

from patcher.lab.results.record import RequestResult
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.summarise import distribution, summarise
from patcher.lab.results.summary import DEFAULT_SHORT_TOKENS
from patcher.lab.results.targets import Targets
from patcher.lab.workload import Trace
from patcher.lab.workload.recording_files import Recording


def recorded_run(
    recording: Recording,
    trace: Trace,
    targets: Targets | None = None,
    short_tokens: int = DEFAULT_SHORT_TOKENS,
) -> ReportedRun:
    """For the requests of `trace`, which is this recording's or a slice of it."""
    results = recorded_results(recording, trace)
    summary = summarise(results, "measured", targets, short_tokens)
    if len(results) == len(recording.requests):
        # Gaps are not recorded for each request, but each decode waits out its step.
        steps = chain.from_iterable(run for _, run in recording.step_runs)
        gaps = chain.from_iterable(repeat(s.microseconds / 1e3, s.decodes) for s in steps)
        summary["all"]["itl_ms"] = distribution(list(gaps))
    knobs = recording.latest.knobs
    return ReportedRun(summary, results, str(knobs.get("prefill_policy", "stock")), knobs)


def recorded_results(recording: Recording, trace: Trace) -> list[RequestResult]:
    results = []
    for request in trace.requests:
        row = recording.requests[int(request.id)][1]
        result = RequestResult(
            request.id,
            request.arrival_s,
            row.prompt_tokens,
            finish_s=request.arrival_s + row.finished / 1e6,
            cached_tokens=row.cached_tokens,
            output_tokens=row.output_tokens,
            preemptions=row.preemptions,
            session=request.session,
            service_tier=row.service_tier,
            target_ttft_ms=row.target_ttft_ms,
            target_itl_ms=row.target_itl_ms,
            tenant=row.tenant,
            refused=row.outcome == "refused",
            pauses=row.decode_steps,
        )
        if row.scheduled is not None:
            result.scheduled_s = request.arrival_s + row.scheduled / 1e6
        if row.first_token is not None:
            result.first_token_s = request.arrival_s + row.first_token / 1e6
        # An abort after some tokens is no failure: vLLM ends a request at a stop string so.
        if not result.refused and (row.outcome == "error" or row.first_token is None):
            result.error = row.outcome
        results.append(result)
    return results
