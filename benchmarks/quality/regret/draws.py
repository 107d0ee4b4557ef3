"""A random machine and workload for each seed."""

import math
import random
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.quality.regret.bound import STOCK_BUDGET, Pair, beside_stock
from patcher.lab.engine.shape import DRAFT_METHODS, DraftMethod, ModelShape
from patcher.lab.sim.cost import REFERENCE, CostModel, Machine
from patcher.lab.sim.effects import Effects
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.trace import Request, Trace

REQUESTS = 200
# For each mix: the share of long prompts, and the lengths of the usual and the long ones.
MIXES = {
    "chat": (0.1, (200, 2_000), (2_000, 6_000)),
    "mixed": (0.1, (100, 1_500), (16_000, 64_000)),
    "documents": (0.3, (2_000, 8_000), (8_000, 24_000)),
    "rare giants": (0.015, (300, 3_000), (40_000, 100_000)),
}
SHARING = ("none", "none", "system prompts", "conversations")
_LONGEST_CONVERSATION = 6
_HYBRID_BLOCKS = (528, 1072, 2176)
# A hybrid model's request holds a few blocks of state beside its tokens.
_STATE_BLOCKS = 4
_BUDGETS = (2048, STOCK_BUDGET)  # vLLM's defaults, on smaller and on larger GPUs.
# An MoE model's kernels are less efficient than a dense model's of as many active weights.
_EXPERT_TOKEN_COST = 2
UNEVEN = Effects(tile_tokens=128, noise=0.05, graph_launch_ms=3, decode_launch_ms=0.5)


@dataclass(frozen=True)
class Experts:
    """An MoE model: a step's time rises steeply until it reads every expert, and then flattens."""

    active: float  # The share of the weights that one token reads.
    tokens: int  # A step of so many reads 95% of the rest.


@dataclass(frozen=True)
class Host:
    """What makes a GPU's steps uneven."""

    launch_ms: float
    largest_graph: int  # tokens
    compile_s: float
    has_workers: bool

    @property
    def effects(self) -> Effects:
        return replace(UNEVEN, compile_s=self.compile_s, has_workers=self.has_workers)


@dataclass(frozen=True)
class SetUp:
    seed: int
    weight_read_ms: float
    overhead_ms: float
    token_cost: float  # Times the reference machine's.
    floor_ms: float
    kv_prompts: float  # The KV cache, in longest prompts.
    sequences: int
    hybrid_block: int | None
    load: float  # Of stock's estimated capacity. It sets the rate of an open loop.
    clients: int | None  # Of a closed loop.
    overlapped: bool  # Async scheduling.
    mix: str
    mean_output: int
    sharing: str
    host_tier: float | None  # Its size, in KV caches.
    budget: int = STOCK_BUDGET
    experts: Experts | None = None
    host: Host | None = None
    drafts: tuple[DraftMethod, int, float] | None = None  # The method, length and acceptance.


def draw(seed: int) -> SetUp:
    """On a GPU with CUDA graphs. A third of the models are small and fast."""
    set_up, rng = draw_smooth(seed), random.Random(f"host {seed}")
    if rng.random() < 1 / 3:
        set_up = replace(
            set_up,
            weight_read_ms=_spread(rng, 0.6, 3),
            overhead_ms=_spread(rng, 0.4, 1.5),
            token_cost=_spread(rng, 0.1, 0.4),
        )
    host = Host(
        launch_ms=_spread(rng, 8, 60),
        # A full batch of decodes has a graph, as under vLLM's defaults.
        largest_graph=rng.choice([size for size in (128, 512) if size >= set_up.sequences]),
        compile_s=rng.choice((0, 0, _spread(rng, 0.2, 14))),
        has_workers=rng.random() < 0.3,
    )
    return replace(set_up, host=host, floor_ms=0, overlapped=rng.random() < 0.85)


def draw_mixed(seed: int) -> SetUp:
    """Only what the policy is for: long prompts among short ones, that can be cut anywhere."""
    plain = {"hybrid_block": None, "host_tier": None, "clients": None, "sharing": "none"}
    return replace(draw(seed), mix="mixed", budget=STOCK_BUDGET, **plain)


def draw_drafts(seed: int) -> SetUp:
    """Those with speculative decoding, under async scheduling."""
    rng = random.Random(f"drafts {seed}")
    drafts = rng.choice(DRAFT_METHODS), rng.randint(2, 5), round(rng.uniform(0.2, 0.8), 2)
    return replace(draw_mixed(seed), drafts=drafts, overlapped=True)


def draw_smooth(seed: int) -> SetUp:
    """With no graphs, as on a CPU or under --enforce-eager."""
    dense, rng = draw_dense(seed), random.Random(f"budget and experts {seed}")
    # vLLM needs a budget of one hybrid block at least.
    budget = rng.choice([each for each in _BUDGETS if each >= (dense.hybrid_block or 0)])
    experts = Experts(round(rng.uniform(0.1, 0.25), 2), rng.randint(30, 80))
    return replace(dense, budget=budget, experts=rng.choice((None, None, experts)))


def draw_dense(seed: int) -> SetUp:
    """The seed's set-up with no experts, at the larger budget."""
    rng = random.Random(f"set-up {seed}")
    spread = partial(_spread, rng)
    return SetUp(
        seed,
        weight_read_ms=spread(3, 60),
        overhead_ms=spread(1, 15),
        token_cost=spread(0.3, 6),
        floor_ms=rng.choice((0, 30, 70)),
        kv_prompts=spread(1.2, 12),
        sequences=round(spread(16, 256)),
        hybrid_block=rng.choice((None, rng.choice(_HYBRID_BLOCKS))),
        load=round(rng.uniform(0.3, 0.9), 2),
        clients=rng.choice((None, None, round(spread(2, 64)))),
        overlapped=rng.random() < 0.5,
        mix=rng.choice(list(MIXES)),
        mean_output=round(spread(20, 160)),
        sharing=rng.choice(SHARING),
        host_tier=rng.choice((None, None, None, spread(1.5, 8))),
    )


def _spread(rng: random.Random, low: float, high: float) -> float:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))), 2)


def jobs_for(set_up: SetUp, target_itl_ms: float | None = None) -> Pair:
    rng = random.Random(f"traffic {set_up.seed}")
    tree = PrefixTree()
    requests = _requests(set_up, tree, rng)
    machine = _machine(set_up, requests)
    starts = sum(not request.after for request in requests)
    rate = set_up.load * starts / _busy_seconds(set_up, machine, requests, tree)
    arrival_s = 0.0
    for number, request in enumerate(requests):
        if number and not request.after:
            arrival_s += rng.expovariate(rate)
        requests[number] = request._replace(arrival_s=round(arrival_s, 6))
    trace = Trace(f"seed {set_up.seed}", "built-in", requests, tree, synthetic=True)
    more: dict[str, Any] = {}
    if set_up.host:
        more["max_cudagraph_capture_size"] = set_up.host.largest_graph
    if set_up.host_tier:
        kv_gib = machine.shape.kv_tokens * machine.kv_bytes_per_token / 2**30
        more["kv_offloading_size"] = round(set_up.host_tier * kv_gib, 2)
    return beside_stock(
        trace.paced(set_up.clients),
        machine,
        target_itl_ms=target_itl_ms,
        max_num_batched_tokens=set_up.budget,
        max_num_seqs=set_up.sequences,
        async_scheduling=set_up.overlapped,
        **more,
    )


def _requests(set_up: SetUp, tree: PrefixTree, rng: random.Random) -> list[Request]:
    long_share, usual, long = MIXES[set_up.mix]
    starts = [ROOT]
    if set_up.sharing != "none":
        starts = [tree.extend(ROOT, rng.randint(500, 8_000)) for _ in range(rng.randint(1, 4))]
    requests: list[Request] = []
    while len(requests) < REQUESTS:
        node, session = rng.choice(starts), f"session {len(requests)}"
        turns = rng.randint(1, _LONGEST_CONVERSATION) if set_up.sharing == "conversations" else 1
        for turn in range(turns):
            added = rng.randint(*(long if not turn and rng.random() < long_share else usual))
            node = tree.extend(node, tree.end[node] + added)
            output = rng.randint(set_up.mean_output // 4, set_up.mean_output * 7 // 4)
            request = Request(str(len(requests)), 0.0, tree.end[node], output, 0, node)
            if turns > 1:
                request = request._replace(session=session)
            if turn:
                request = request._replace(after=(requests[-1].id,), think_s=rng.expovariate(0.5))
            requests.append(request)
    return requests


def _machine(set_up: SetUp, requests: list[Request]) -> Machine:
    reference = REFERENCE.cost
    cost = replace(
        reference,
        step_overhead_ms=set_up.overhead_ms,
        weight_read_ms=set_up.weight_read_ms,
        per_token_us=set_up.token_cost * reference.per_token_us,
        per_attention_pair_ns=set_up.token_cost * reference.per_attention_pair_ns,
        launch_ms=set_up.host.launch_ms if set_up.host else 0,
    )
    if set_up.experts:
        cost = _with_experts(cost, set_up.experts)
    longest = max(request.prompt_tokens + request.output_tokens for request in requests)
    block = set_up.hybrid_block or ModelShape.block_size
    kv_tokens = max(round(set_up.kv_prompts * longest), longest + _STATE_BLOCKS * block)
    shape = ModelShape(longest, kv_tokens, block, hybrid=bool(set_up.hybrid_block))
    if set_up.drafts:
        method, tokens, acceptance = set_up.drafts
        shape = replace(
            shape, draft_method=method, draft_tokens=tokens, draft_acceptance=acceptance
        )
    effects = set_up.host.effects if set_up.host else Effects(set_up.floor_ms)
    return Machine(f"seed {set_up.seed}", cost, shape, effects=effects)


def _with_experts(dense: CostModel, experts: Experts) -> CostModel:
    """As many weights, of which a token uses few. Reading them hides none of the tokens' work."""
    routed_ms = (1 - experts.active) * dense.weight_read_ms
    return replace(
        dense,
        weight_read_ms=experts.active * dense.weight_read_ms,
        per_token_us=0.0,
        serial_per_token_us=_EXPERT_TOKEN_COST * experts.active * dense.per_token_us,
        expert_read_ms=routed_ms,
        expert_read_per_token_us=-math.log(1 - 0.95) * 1e3 * routed_ms / experts.tokens,
    )


def _busy_seconds(
    set_up: SetUp, machine: Machine, requests: list[Request], tree: PrefixTree
) -> float:
    """About what stock needs for them all: full steps of prefill, and full batches of decodes."""
    cost, shape = machine.cost, machine.shape
    mean_tokens = sum(r.prompt_tokens + r.output_tokens for r in requests) // len(requests)
    held = mean_tokens + 2 * shape.block_size * shape.hybrid
    batch = max(1, min(set_up.sequences, shape.kv_tokens // held))
    decode_s = cost.step_seconds([1] * batch, [mean_tokens] * batch)
    seconds = sum(request.output_tokens for request in requests) * decode_s / batch
    for request in requests:
        for start in range(
            tree.end[tree.parent[request.prefix_node]], request.prompt_tokens, set_up.budget
        ):
            chunk = min(set_up.budget, request.prompt_tokens - start)
            step_s = cost.step_seconds([chunk, *[1] * batch], [start, *[mean_tokens] * batch])
            seconds += max(step_s, set_up.floor_ms / 1e3, cost.launch_ms / 1e3) - decode_s
    return seconds
