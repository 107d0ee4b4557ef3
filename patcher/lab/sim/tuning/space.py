"""The settings that are searched: for each policy, a ladder of values for each of its knobs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf

from patcher.lab.sim.cost import DefaultGraphs
from patcher.lab.sim.estimate.gpus import is_at_least
from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.trials import Problem
from patcher.policy.values import Value
from patcher.policy.vllm_view.graphs import USUAL_LARGEST_GRAPH
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import (
    BUDGET,
    CAPTURE_SIZE,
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
from patcher.serve.knobs.vllm_flags import CACHE_WINDOW, FAIR_THRESHOLD, PREFILL_HOLD, Switch
from patcher.serve.launch.capture import largest_graph

Axis = Knob | Switch
Position = tuple[int, ...]  # A rung of each ladder.

_BUDGETS = (64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_SEQUENCES = (2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_CHUNK_CAPS = (64, 128, 256, 384, 512, 768, 1024, 2048, 4096)
_LONG_LENGTHS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 24576, 32768)
_SLOTS = (2, 3, 4, 8, 16)
_TPOT_MULTIPLES = (0.3, 0.5, 0.7, 0.9, 1.25, 2, 4)
_COLD_WAITS_S = (30, 120, 360)


@dataclass(frozen=True)
class Family:
    """One policy's settings. The search tries knobs in the ladders' order."""

    policy: str
    ladders: Mapping[Axis, list[float]]
    starts: list[dict[Axis, float]]
    defaults: Mapping[Axis, float]  # What is the same as unset, where that is not 0.
    fixed: Mapping[Knob, Value] = field(default_factory=dict)
    # The budget, where the largest CUDA graph follows the sequences. None on other devices.
    usual_budget: int | None = None

    def seeds(self) -> list[Position]:
        return list(dict.fromkeys(map(self.nearest, self.starts)))

    def plain(self) -> Position:
        return self.nearest({})

    def nearest(self, values: Mapping[Axis, float]) -> Position:
        """The first rung at or above each value, or else the top one."""
        wanted = {**self.defaults, **values}
        return tuple(
            next((i for i, rung in enumerate(rungs) if rung >= wanted.get(axis, 0)), len(rungs) - 1)
            for axis, rungs in self.ladders.items()
        )

    def moved(self, position: Position, axis: int, rungs: int) -> Position:
        top = len(list(self.ladders.values())[axis]) - 1
        return (*position[:axis], min(max(position[axis] + rungs, 0), top), *position[axis + 1 :])

    def candidate(self, position: Position) -> Candidate:
        """Leaves out knobs without effect, so that equal settings are run once."""
        ladders = self.ladders.items()
        rungs = {axis: ladder[i] for (axis, ladder), i in zip(ladders, position, strict=True)}
        budget = rungs.get(BUDGET, inf)
        rungs[SEQUENCES] = min(rungs[SEQUENCES], budget)
        if self.policy == "stock" and rungs[LONG_THRESHOLD] >= budget:
            rungs |= {LONG_THRESHOLD: inf, FAIR_THRESHOLD: 0}
        if self.policy == "slots" and rungs[LONG_SLOTS] >= rungs[SLOTS]:
            rungs[LONG_SLOTS] = rungs[SLOTS]
            del rungs[LONG_THRESHOLD]
        chosen = {axis: rung for axis, rung in rungs.items() if rung != self.defaults.get(axis, 0)}
        policy: dict[Knob, Value] = {} if self.policy == "stock" else {POLICY: self.policy}
        knobs = {axis: rung for axis, rung in chosen.items() if isinstance(axis, Knob)}
        if self._would_lose_graphs(rungs):
            knobs[CAPTURE_SIZE] = USUAL_LARGEST_GRAPH
        flags = dict(flag for axis in chosen if isinstance(axis, Switch) for flag in axis.flags)
        return Candidate.explicit({**policy, **self.fixed, **knobs}, flags)

    def _would_lose_graphs(self, rungs: Mapping[Axis, float]) -> bool:
        """Keeping them takes no more memory than stock's defaults do, so it is not searched."""
        if self.usual_budget is None:
            return False
        budget = int(rungs.get(BUDGET, self.usual_budget))
        kept, usual = (int(each[SEQUENCES]) for each in (rungs, self.defaults))
        return largest_graph(kept, budget) < largest_graph(usual, budget)

    def searching(self, axis: Axis, ladder: list[float], start: float) -> "Family":
        """It is tried first, as its few rungs cost little."""
        seeds = [others | {axis: start} for others in self.starts]
        return replace(self, ladders={axis: ladder, **self.ladders}, starts=seeds)


def families(problem: Problem, current: Settings | None = None) -> list[Family]:
    """Stock, adaptive and slots. What the operator chose and no objective can judge is kept."""
    chosen = {knob: each.value for knob, each in current.by_knob.items()} if current else {}
    stock, adaptive, slots = _batching_families(problem)
    for switch in _stock_switches(problem):
        stock = stock.searching(switch, [0, 1], 1)
    adaptive = replace(adaptive, fixed={k: chosen[k] for k in NEED_ADAPTIVE if k in chosen})
    if any(request.after for request in problem.trace.requests):
        # Cold prompts pay for a wait, so the operator's own is the longest that is tried.
        longest = float(chosen.get(MAX_COLD_WAIT, _COLD_WAITS_S[-1]))
        waits = [0, *(wait for wait in _COLD_WAITS_S if wait < longest), longest]
        fixed = {knob: value for knob, value in adaptive.fixed.items() if knob != MAX_COLD_WAIT}
        adaptive = replace(adaptive, fixed=fixed).searching(MAX_COLD_WAIT, waits, 0)
        adaptive = replace(adaptive, starts=[*adaptive.starts, {MAX_COLD_WAIT: longest}])
    space = [stock, adaptive, slots]
    if (gib := problem.host_memory_gib) is not None:
        return [family.searching(KV_OFFLOAD, [0, gib / 2, gib], gib) for family in space]
    tier = {KV_OFFLOAD: chosen[KV_OFFLOAD]} if KV_OFFLOAD in chosen else {}
    return [replace(family, fixed={**family.fixed, **tier}) for family in space]


def _stock_switches(problem: Problem) -> list[Switch]:
    """Those that the release has, and that could change anything here."""
    in_order = problem.engine_options.get("scheduling_policy") != "priority"
    matters = {
        FAIR_THRESHOLD: True,
        CACHE_WINDOW: in_order and problem.shares_prefixes,
        PREFILL_HOLD: problem.ranks > 1,
    }
    return [s for s in matters if matters[s] and is_at_least(problem.vllm, s.since)]


def _batching_families(problem: Problem) -> list[Family]:
    machine, requests = problem.machine, problem.trace.requests
    usual, most = machine.default_budget, machine.default_sequences
    length = machine.shape.max_model_len
    block = machine.shape.block_size if machine.shape.hybrid else 1
    # A larger budget takes memory that is not modelled, and cannot be set on a running server.
    budgets = _whole_blocks((*(n for n in _BUDGETS if n < usual), usual), block)
    counts: list[float] = [n for n in _SEQUENCES if n < min(most, len(requests))]
    counts.append(most)
    caps = [cap for cap in _whole_blocks(_CHUNK_CAPS, block) if cap <= length]
    longest = min(length, max(request.prompt_tokens for request in requests))
    long_lengths: list[float] = [n for n in _LONG_LENGTHS if n < longest] or [max(longest, 1)]
    tpot_ms = problem.targets.tpot_ms or 0  # Without that limit, an ITL target gains nothing.
    targets = sorted({0, *(float(f"{tpot_ms * m:.3g}") for m in _TPOT_MULTIPLES)})

    def family(policy: str, ladders: dict[Axis, list[float]], *shapes: dict[Axis, float]) -> Family:
        # Few sequences trade TTFT for TPOT, an optimum that no climb from many would find.
        starts = [shape | {SEQUENCES: count} for count in (most, 32, 4) for shape in shapes]
        defaults: dict[Axis, float] = {SEQUENCES: most, BUDGET: usual, LONG_THRESHOLD: inf}
        budget = usual if machine.default_graphs is DefaultGraphs.BY_SEQUENCES else None
        return Family(policy, {SEQUENCES: counts, **ladders}, starts, defaults, usual_budget=budget)

    return [
        family(
            "stock",
            {BUDGET: budgets, LONG_THRESHOLD: [*caps, inf]},
            {BUDGET: usual / 4, LONG_THRESHOLD: usual / 32},
            {BUDGET: usual / 16},
            {BUDGET: usual / 2},
        ),
        family("adaptive", {TARGET_ITL: targets}, {}, {TARGET_ITL: 0.85 * tpot_ms}),
        family(
            "slots",
            {
                BUDGET: budgets,
                LONG_THRESHOLD: long_lengths,
                SLOTS: [*_SLOTS],
                LONG_SLOTS: [1, *_SLOTS],
            },
            {BUDGET: usual / 8, SLOTS: 4, LONG_SLOTS: 1, LONG_THRESHOLD: longest / 8},
        ),
    ]


def _whole_blocks(sizes: Iterable[int], block: int) -> list[float]:
    return sorted({max(1, size // block) * block for size in sizes})
