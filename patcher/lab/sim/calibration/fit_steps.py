"""Fits a cost model to the steps and arrivals that a server recorded."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.sim.calibration.coefficients import fit_coefficients
from patcher.lab.sim.calibration.search import Vector
from patcher.lab.sim.cost import CostModel
from patcher.lab.workload.recording_files import Header, Recording, Row, Step
from patcher.policy.vllm_view.graphs import Graphs

with needs_analysis_extra("fitting a cost model"):
    import numpy as np
    from scipy.optimize import least_squares

Span = Sequence[Step]

_LONGEST_SPAN = 8
_MOST_SPANS = 200  # With a prefill, and again without.
_FEWEST_SPANS = 4
_WARMING_UP = 3  # A step this many times slower than modelled was compiling, or was suspended.
_ABOVE_ENVELOPE = 0.01


def fit_steps(recording: Recording) -> tuple[CostModel, dict[str, float]]:
    """The model, and its median error on the steps with a prefill and on those without."""
    kinds: dict[str, list[Span]] = {"prefill": [], "decode": []}
    for header, run in recording.step_runs:
        for span in _spans(run) if header.async_scheduling else ([step] for step in run):
            if _measured(span):
                kinds["prefill" if any(step.chunks for step in span) else "decode"].append(span)
    if len(kinds["prefill"]) < _FEWEST_SPANS:
        raise UserError(
            f"{recording.name} has too few timed prefills to fit a cost model; "
            "record more traffic, or give --cost-model"
        )
    rng = random.Random(0)
    kinds = {k: rng.sample(v, min(len(v), _MOST_SPANS)) for k, v in kinds.items() if v}
    spans = [span for each in kinds.values() for span in each]
    graphs = recorded_graphs(recording.latest)
    shapes = [[_shape(step) for step in span] for span in spans]
    measured = np.array([_measured(span) for span in spans])

    def ratios(cost: CostModel) -> Vector:
        modelled = [
            sum(cost.whole_step_seconds(*shape, graphs) for shape in span) for span in shapes
        ]
        return np.asarray(modelled / measured)

    step_ms = 1e3 * float(np.quantile(measured / [len(span) for span in spans], 0.1))
    tokens = [sum(sum(new) for new, _ in span) for span in shapes]
    token_us = 1e6 * float(np.quantile((measured / tokens)[: len(kinds["prefill"])], 0.1))
    optional = {"mixed_step_per_context_token_ns": 100 * step_ms, "per_request_us": 50 * step_ms}
    beyond_graphs_ms = [
        1e3 * seconds / count
        for span, seconds in zip(shapes, measured, strict=True)
        if graphs.sizes and (count := sum(sum(new) > graphs.largest for new, _ in span))
    ]
    launch_ms = float(np.quantile(beyond_graphs_ms, 0.1)) if beyond_graphs_ms else 0.0
    _, cost = fit_coefficients(step_ms, token_us, optional, ratios, launch_ms)
    # That fit finds the typical step, but a queue is made of the mean one.
    usual = ratios(cost) > 1 / _WARMING_UP
    cost = cost.scaled(float(measured[usual].sum() / (ratios(cost) * measured)[usual].sum()))
    errors = iter(abs(ratios(cost) - 1).tolist())
    by_kind = {kind: median([next(errors) for _ in each]) for kind, each in kinds.items()}
    return _with_front_end(cost, [row for _, row in recording.requests]), by_kind


def recorded_graphs(header: Header) -> Graphs:
    sizes = tuple(sorted(header.graph_sizes or ()))
    return Graphs(sizes, max(sizes, default=0))


def _spans(run: Iterable[Step]) -> Iterator[Span]:
    """Steps whose time is known only in sum.

    An async engine collects a step after launching the next, so a slow launch is booked to the
    step before it. Decodes launch quickly, so a span ends before each step of decodes alone.
    """
    span: list[Step] = []
    for step in run:
        if span and (not step.chunks or len(span) == _LONGEST_SPAN):
            yield span
            span = []
        span.append(step)
    yield span


def _measured(span: Span) -> float:
    return sum(step.microseconds for step in span) / 1e6


def _shape(step: Step) -> tuple[list[int], list[int]]:
    """Each request's tokens and context. Of the decodes', only the sum and the longest matter."""
    others = max(0, step.decodes - 1)
    mean = (step.decode_context - step.longest_decode_context) // max(1, others)
    contexts = [step.longest_decode_context][: step.decodes] + [mean] * others
    each, more = divmod(step.drafts, max(1, step.decodes))
    tokens = [1 + each + (n < more) for n in range(step.decodes)] + [new for new, _ in step.chunks]
    return tokens, contexts + [old for _, old in step.chunks]


def _with_front_end(cost: CostModel, rows: Sequence[Row]) -> CostModel:
    """Most requests also wait for a step to end, so this fits the line under their delays."""
    delays_ms = np.array([row.queued / 1e3 for row in rows])
    thousands = np.array([row.prompt_tokens / 1e3 for row in rows])

    def residuals(point: Vector) -> Vector:
        excess = point[0] + point[1] * thousands - delays_ms
        return np.where(excess > 0, excess, _ABOVE_ENVELOPE * excess)

    latency_ms, token_us = least_squares(residuals, [0.1, 0.1], bounds=(0, np.inf)).x.tolist()
    return replace(cost, request_latency_ms=latency_ms, front_end_per_token_us=token_us)
