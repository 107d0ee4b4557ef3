"""The settings that are searched: for each policy, a ladder of values for each of its knobs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf

from patcher.knobs.settings import Settings
from patcher.knobs.table import (
    BUDGET,
    KV_OFFLOAD,
    LONG_SLOTS,
    LONG_THRESHOLD,
    MAX_COLD_WAIT,
    NEED_ADAPTIVE,
    POLICY,
    SEQUENCES,
    SLOTS,
    TARGET_ITL,
    Knob,
)
from patcher.policy.values import Value
from patcher.results import Targets
from patcher.sim.cost import Machine
from patcher.sim.tuning.candidate import Candidate
from patcher.workload import Trace

Position = tuple[int, ...]  # A rung of each ladder.

# A larger budget takes activation memory, which the simulator does not model.
_BUDGETS = (64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384)
_SEQUENCES = (2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_CHUNK_CAPS = (64, 128, 256, 384, 512, 768, 1024, 2048, 4096)
_LONG_LENGTHS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 24576, 32768)
_SLOTS = (2, 3, 4, 8, 16)
_TPOT_MULTIPLES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1, 1.1, 1.25, 1.5, 2, 2.5, 4, 8)
_COLD_WAITS_S = (30, 120, 360)
_IDLE_STEPS_PER_TARGET = 8  # Centres the ITL ladder where there is no TPOT limit.


@dataclass(frozen=True)
class Family:
    """One policy's settings. The search tries knobs in the ladders' order."""

    policy: str
    ladders: Mapping[Knob, list[float]]
    starts: list[dict[Knob, float]]
    fixed: Mapping[Knob, Value] = field(default_factory=dict)

    def seeds(self) -> list[Position]:
        return list(dict.fromkeys(map(self._nearest, self.starts)))

    def moved(self, position: Position, axis: int, rungs: int) -> Position:
        top = len(list(self.ladders.values())[axis]) - 1
        return (*position[:axis], min(max(position[axis] + rungs, 0), top), *position[axis + 1 :])

    def candidate(self, position: Position) -> Candidate:
        """Leaves out knobs without effect, so that equal settings are run once."""
        ladders = self.ladders.items()
        rungs = {knob: ladder[i] for (knob, ladder), i in zip(ladders, position, strict=True)}
        rungs[SEQUENCES] = min(rungs[SEQUENCES], rungs[BUDGET])
        if self.policy == "stock" and rungs[LONG_THRESHOLD] >= rungs[BUDGET]:
            del rungs[LONG_THRESHOLD]
        if self.policy == "slots" and rungs[LONG_SLOTS] >= rungs[SLOTS]:
            rungs[LONG_SLOTS] = rungs[SLOTS]
            del rungs[LONG_THRESHOLD]
        policy: dict[Knob, Value] = {} if self.policy == "stock" else {POLICY: self.policy}
        chosen = {knob: value for knob, value in rungs.items() if value}  # A rung of 0 is off.
        return Candidate.explicit({**policy, **self.fixed, **chosen})

    def searching(self, knob: Knob, ladder: list[float], start: float) -> "Family":
        seeds = [others | {knob: start} for others in self.starts]
        return replace(self, ladders={**self.ladders, knob: ladder}, starts=seeds)

    def _nearest(self, wanted: Mapping[Knob, float]) -> Position:
        """The first rung at or above each wanted value, or else the top one."""
        return tuple(
            next((i for i, rung in enumerate(ladder) if rung >= wanted[knob]), len(ladder) - 1)
            for knob, ladder in self.ladders.items()
        )


def families(
    trace: Trace,
    machine: Machine,
    targets: Targets,
    current: Settings | None = None,
    host_memory_gib: float | None = None,
) -> list[Family]:
    """What the operator chose in `current` and no objective can judge is kept."""
    chosen = {knob: each.value for knob, each in current.by_knob.items()} if current else {}
    stock, adaptive, slots = _batching_families(trace, machine, targets)
    adaptive = replace(adaptive, fixed={k: chosen[k] for k in NEED_ADAPTIVE if k in chosen})
    if any(request.after for request in trace.requests):
        # Cold prompts pay for a wait, so the operator's own is the longest that is tried.
        longest = float(chosen.get(MAX_COLD_WAIT, _COLD_WAITS_S[-1]))
        waits = [0, *(wait for wait in _COLD_WAITS_S if wait < longest), longest]
        fixed = {knob: value for knob, value in adaptive.fixed.items() if knob != MAX_COLD_WAIT}
        adaptive = replace(adaptive, fixed=fixed).searching(MAX_COLD_WAIT, waits, 0)
        holding = [start | {MAX_COLD_WAIT: longest} for start in adaptive.starts[:4]]
        adaptive = replace(adaptive, starts=[*adaptive.starts, *holding])
    space = [stock, adaptive, slots]
    if host_memory_gib is not None:
        sizes = [0, host_memory_gib / 2, host_memory_gib]
        return [family.searching(KV_OFFLOAD, sizes, host_memory_gib) for family in space]
    tier = {KV_OFFLOAD: chosen[KV_OFFLOAD]} if KV_OFFLOAD in chosen else {}
    return [replace(family, fixed={**family.fixed, **tier}) for family in space]


def _batching_families(trace: Trace, machine: Machine, targets: Targets) -> list[Family]:
    usual, most = machine.default_budget, machine.default_sequences
    length = machine.shape.max_model_len
    block = machine.shape.block_size if machine.shape.hybrid else 1
    budgets = _whole_blocks((*_BUDGETS, usual), block)
    counts: list[float] = [n for n in _SEQUENCES if n < min(most, len(trace.requests))]
    counts.append(most)
    caps = [cap for cap in _whole_blocks(_CHUNK_CAPS, block) if cap <= length]
    longest = min(length, max(request.prompt_tokens for request in trace.requests))
    long_lengths: list[float] = [n for n in _LONG_LENGTHS if n < longest] or [max(longest, 1)]
    tpot_ms = targets.tpot_ms or _IDLE_STEPS_PER_TARGET * 1e3 * machine.cost.step_seconds([1], [0])

    # Few sequences trade TTFT for TPOT, an optimum that no climb from many would find.
    def starts(*shapes: dict[Knob, float]) -> list[dict[Knob, float]]:
        return [shape | {SEQUENCES: count} for count in (most, 32, 4) for shape in shapes]

    stock = Family(
        "stock",
        {SEQUENCES: counts, BUDGET: budgets, LONG_THRESHOLD: [*caps, inf]},
        starts(
            {BUDGET: usual / 2, LONG_THRESHOLD: inf},
            {BUDGET: usual / 16, LONG_THRESHOLD: inf},
            {BUDGET: usual / 4, LONG_THRESHOLD: usual / 32},
        ),
    )
    slots = Family(
        "slots",
        {
            SEQUENCES: counts,
            BUDGET: budgets,
            LONG_THRESHOLD: long_lengths,
            SLOTS: [*_SLOTS],
            LONG_SLOTS: [1, *_SLOTS],
        },
        starts(
            {BUDGET: usual / 2, SLOTS: 2, LONG_SLOTS: 1, LONG_THRESHOLD: longest / 4},
            {BUDGET: usual / 8, SLOTS: 4, LONG_SLOTS: 1, LONG_THRESHOLD: longest / 16},
        ),
    )
    adaptive = Family(
        "adaptive",
        {
            TARGET_ITL: [0, *sorted({float(f"{tpot_ms * m:.3g}") for m in _TPOT_MULTIPLES})],
            SEQUENCES: counts,
            BUDGET: budgets,
        },
        starts(
            {BUDGET: usual, TARGET_ITL: 0},
            *({BUDGET: inf, TARGET_ITL: tpot_ms * m} for m in (0.85, 0.45, 2.4)),
        ),
    )
    return [stock, adaptive, slots]


def _whole_blocks(sizes: Iterable[int], block: int) -> list[float]:
    return sorted({max(1, size // block) * block for size in sizes})
