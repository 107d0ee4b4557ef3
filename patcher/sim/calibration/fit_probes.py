"""Fits the coefficients to probes. They run alone, so their steps follow from the budget."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from patcher.client.probes import SMALLEST_BUDGET, Sample
from patcher.engine.shape import ModelShape
from patcher.extras import needs_analysis_extra
from patcher.sim.calibration.search import OUTLIER, Vector
from patcher.sim.cost import CostModel

with needs_analysis_extra("fitting a cost model"):
    import numpy as np
    from scipy.optimize import least_squares

_PULL = 0.01
_CLEARLY_WORSE = 1.1


@dataclass(frozen=True)
class ProbeFit:
    cost: CostModel
    budget: int | None  # None if it cut no probe, and was not given.
    errors: dict[str, float]


def fit_probes(samples: Sequence[Sample], shape: ModelShape, budget: int | None) -> ProbeFit:
    """Without a budget, tries each power of two."""
    samples = _medians(samples)
    longest = max(sample.prompt for sample in samples)
    uncut = 2 * longest + shape.block_size
    smallest = max(SMALLEST_BUDGET, shape.block_size + 1 if shape.hybrid else 0)
    powers = [2**n for n in range(32) if smallest <= 2**n < longest]
    if budget is None and any(sample.kind == "stall" for sample in samples):
        losses = {each: _fit(samples, shape, each)[0] for each in powers}
        best = min(losses, key=losses.__getitem__, default=None)
        if best and losses[best] * _CLEARLY_WORSE < _fit(samples, shape, uncut)[0]:
            budget = best
    _, cost = _fit(samples, shape, budget or uncut)
    errors = defaultdict(list)
    for sample in samples:
        modelled = predict(cost, sample, shape, budget or uncut)
        errors[sample.kind].append(abs(modelled / sample.seconds - 1))
    return ProbeFit(cost, budget, {kind: median(each) for kind, each in errors.items()})


def predict(cost: CostModel, sample: Sample, shape: ModelShape, budget: int) -> float:
    if sample.kind == "decode":
        return cost.step_seconds([1] * sample.batch, [sample.context] * sample.batch)
    latency = cost.request_latency_ms / 1e3
    if sample.kind == "prefill":
        chunks = _chunks(sample.prompt, budget, shape)
        return latency + sum(cost.step_seconds([new], [old]) for new, old in chunks)
    chunks = _chunks(sample.prompt, budget - 1, shape)
    steps = [cost.step_seconds([1, new], [sample.context, old]) for new, old in chunks]
    if sample.kind == "stall":
        return max(steps)
    # The prompt first waits out the decode steps that are under way or already planned.
    return latency + cost.step_seconds([1], [sample.context]) + sum(steps)


def _chunks(prompt: int, budget: int, shape: ModelShape) -> Iterator[tuple[int, int]]:
    """Each chunk's tokens and context. A hybrid model stops at its prompt's last block end."""
    block = shape.block_size if shape.hybrid else 1
    size, aligned = max(block, budget // block * block), prompt // block * block
    for done in range(0, aligned, size):
        yield min(size, aligned - done), done
    if prompt > aligned:
        yield prompt - aligned, aligned


def _medians(samples: Sequence[Sample]) -> list[Sample]:
    repeats = defaultdict(list)
    for sample in samples:
        repeats[replace(sample, seconds=0)].append(sample.seconds)
    return [replace(probe, seconds=median(times)) for probe, times in repeats.items()]


def _fit(samples: Sequence[Sample], shape: ModelShape, budget: int) -> tuple[float, CostModel]:
    guess = _rough_guess(samples)
    # Optional coefficients are drawn to zero, the others to the guess.
    rest = np.array([1, 1, 1, 1, 1, 0, 0, 0.0])

    def cost_at(point: Vector) -> CostModel:
        return CostModel(*(guess * point).tolist())

    def residuals(point: Vector) -> Vector:
        cost = cost_at(point)
        ratios = [predict(cost, sample, shape, budget) / sample.seconds for sample in samples]
        return np.concatenate([np.log(ratios), _PULL * (np.log1p(point) - np.log1p(rest))])

    # The slower of two bounds hides the other from the solver, so start on both sides.
    starts = ([1, 1, 1, 1, 1, 0.1, 0.1, 0.1], [3, 0.5, 0.7, 3, 10, 0.1, 0.1, 1])
    fits = [
        least_squares(
            residuals, start, bounds=(0, np.inf), loss="soft_l1", f_scale=OUTLIER, max_nfev=60
        )
        for start in starts
    ]
    best = min(fits, key=lambda fit: fit.cost)
    return best.cost, cost_at(np.where(best.x < 1e-4, 0, best.x))


def _rough_guess(samples: Sequence[Sample]) -> Vector:
    """The size of each coefficient, from the fastest decode step and the fastest prefill."""
    step_ms = 1e3 * min(s.seconds for s in samples if s.kind == "decode")
    token_us = 1e6 * min(s.seconds / s.prompt for s in samples if s.kind == "prefill")
    cached_ns = step_ms * 10
    guess = CostModel(
        step_overhead_ms=step_ms / 4,
        weight_read_ms=step_ms * 3 / 4,
        per_token_us=token_us * 0.8,
        per_attention_pair_ns=token_us / 25,
        per_cached_token_ns=cached_ns,
        mixed_step_per_context_token_ns=10 * cached_ns,
        front_end_per_token_us=0,  # Probes are token ids, and skip the tokenizer.
        request_latency_ms=step_ms,
    )
    return np.array(list(vars(guess).values()))
