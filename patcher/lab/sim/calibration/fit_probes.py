"""Fits the coefficients to probes. They run alone, so their steps follow from the budget."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from patcher.lab.client.probes import SMALLEST_BUDGET, Sample
from patcher.lab.engine.shape import ModelShape
from patcher.lab.sim.calibration.coefficients import fit_coefficients
from patcher.lab.sim.cost import CostModel
from patcher.policy.vllm_view.graphs import USUAL_LARGEST_GRAPH, Graphs

_CLEARLY_WORSE = 1.1
# A server does not report its graphs, so these are taken for vLLM's usual ones.
_GRAPHS = Graphs(tuple(range(1, USUAL_LARGEST_GRAPH + 1)), USUAL_LARGEST_GRAPH)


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
        return latency + sum(cost.whole_step_seconds([new], [old], _GRAPHS) for new, old in chunks)
    chunks = _chunks(sample.prompt, budget - 1, shape)
    steps = [
        cost.whole_step_seconds([1, new], [sample.context, old], _GRAPHS) for new, old in chunks
    ]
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
    step_ms = 1e3 * min(s.seconds for s in samples if s.kind == "decode")
    token_us = 1e6 * min(s.seconds / s.prompt for s in samples if s.kind == "prefill")
    # Probes are token ids, and so show nothing of the tokenizer's time.
    optional = {"mixed_step_per_context_token_ns": 100 * step_ms, "request_latency_ms": step_ms}
    beyond = [s.seconds for s in samples if s.kind == "prefill" and s.prompt > _GRAPHS.largest]
    return fit_coefficients(
        step_ms,
        token_us,
        optional,
        lambda cost: [predict(cost, sample, shape, budget) / sample.seconds for sample in samples],
        1e3 * min(beyond, default=0) * (budget > _GRAPHS.largest),
    )
