"""Random servers and traffic. Each follows from a seed alone, whatever the source says."""

from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from unittest import mock

from patcher.lab.engine.core import graph_arguments
from patcher.lab.engine.shape import DRAFT_METHODS, ModelShape
from patcher.lab.sim.cost import SMOOTH
from patcher.lab.sim.effects import Effects
from tests.policy.on_vllm.harness import Server, adaptive, slots

PREFIX_LENGTH = 200
LEAST_TARGET_MS = 5
TOKENS_PER_GIB = 2**30 // 131_072


@dataclass(frozen=True)
class Arrival:
    length: int
    output: int
    # It comes once both have passed. A turn's seconds count from the end of the one before.
    step: int = 0
    seconds: float = 0.0
    priority: int = 0
    family: int | None = None  # prompts of one family share their first PREFIX_LENGTH tokens
    abort_after: int | None = None
    session: int | None = None  # a turn starts with all of its session's last one
    images: tuple[tuple[str, int, int], ...] = ()
    flex: bool = False
    ttft_ms: float | None = None
    itl_ms: float | None = None
    tenant: str | None = None


@dataclass(frozen=True)
class Change:
    """A new live profile."""

    step: int
    policy: str
    budget: int
    shed_late: bool = False
    cold_wait_s: float | None = None


@dataclass(frozen=True)
class Scenario:
    shape: ModelShape
    budget: int
    seqs: int
    arrivals: tuple[Arrival, ...]
    slots: int = 2
    long_slots: int = 2
    threshold: int = 0
    target_ms: float | None = 50
    slowdown: float = 1  # beside the reference machine
    caching: bool = True
    by_priority: bool = False
    overlapped: bool = False
    stages: int = 1
    throttle_every: int = 1
    drafter: bool = False
    draft_method: str = "eagle"
    acceptance: float = 0.0
    tier_tokens: int = 0
    # An operator stops admission at this step, until the running requests have drained.
    drain_at: int | None = None
    encoder_tokens: int = 0
    whole_images: bool = False
    pooling: bool = False
    cold_wait_s: float | None = None
    ttft_ms: float | None = None
    shed_late: bool = False
    changes: tuple[Change, ...] = ()
    tenant_weights: str | None = None
    # A GPU: its largest CUDA graph, in tokens, the launch time beyond it, and its first pauses.
    largest_graph: int = 0
    launch_ms: float = 0
    compile_s: float = 0
    has_workers: bool = False

    @staticmethod
    def written_as(written):
        """The reverse of `as_written`."""
        parts = {
            "shape": ModelShape(**written["shape"]),
            "arrivals": tuple(Arrival(**arrival) for arrival in written["arrivals"]),
            "changes": tuple(Change(**change) for change in written.get("changes", ())),
        }
        return Scenario(**written | parts)

    @property
    def cost(self):
        return replace(SMOOTH.cost.scaled(self.slowdown), launch_ms=self.launch_ms)

    def knobs(self, policy):
        if policy == "slots":
            return slots(self.slots, self.long_slots, self.threshold)
        if policy == "stock":
            return slots(1)
        tenants = {"tenant_header": "x-tenant", "tenant_weights": self.tenant_weights}
        return (
            adaptive(self.target_ms)
            | (tenants if self.tenant_weights else {})
            | {
                "min_target_itl_ms": LEAST_TARGET_MS,
                "min_target_ttft_ms": LEAST_TARGET_MS,
                "target_ttft_ms": self.ttft_ms,
                "shed_late": self.shed_late,
                "max_cold_wait_s": self.cold_wait_s,
            }
        )

    def after(self, change):
        return replace(
            self, budget=change.budget, shed_late=change.shed_late, cold_wait_s=change.cold_wait_s
        )

    def server(self, **arguments):
        defaults = {
            "enable_prefix_caching": self.caching,
            "scheduling_policy": "priority" if self.by_priority else "fcfs",
            "async_scheduling": self.overlapped,
            "pipeline_parallel_size": self.stages,
            "disable_chunked_mm_input": self.whole_images,
        }
        if self.tier_tokens:
            defaults["kv_offloading_size"] = self.tier_tokens / TOKENS_PER_GIB
        if self.pooling:
            defaults |= {"runner": "pooling", "convert": "embed"}
        if self.largest_graph:
            defaults |= graph_arguments() | {"max_cudagraph_capture_size": self.largest_graph}
        server = self._build(defaults | arguments)
        server.cost = self.cost
        if self.largest_graph:
            server.clock.effects = Effects(compile_s=self.compile_s, has_workers=self.has_workers)
        if self.encoder_tokens:
            server.give_encoder(self.encoder_tokens)
        return server

    def _build(self, arguments):
        drafts = {"draft_method": self.draft_method, "draft_acceptance": self.acceptance}
        shape = replace(self.shape, draft_tokens=3 * self.drafter, **drafts)
        try:
            return Server(shape, self.budget, self.seqs, **arguments)
        except ValueError as error:
            if "V1" not in str(error):
                raise
        # Some releases run an async pipeline only on the V2 runner, which a GPU host would pick.
        with mock.patch("vllm.config.vllm.HAS_TRITON", True):
            return Server(shape, self.budget, self.seqs, **arguments)


def as_written(value):
    """Plain values without the defaults, as regressions.yaml holds a scenario."""
    if isinstance(value, tuple):
        return list(map(as_written, value))
    if not is_dataclass(value):
        return value
    defaults = {field.name: field.default for field in fields(value)}
    return {name: as_written(own) for name, own in vars(value).items() if own != defaults[name]}


def crowded(rng):
    """A server so small that every limit on tokens, blocks and sequences is hit often."""
    kind = rng.choice(["dense", "dense", "hybrid", "window"])
    # Long answers outgrow the cache, so that vLLM preempts.
    outgrows = rng.random() < 0.25
    lengths = [(1, 3), (1, 100), (100, 300), (100, 300) if outgrows else (300, 900), (500, 900)]
    least_kv = {"dense": 1024, "hybrid": 1400, "window": 2100}[kind]
    shape = ModelShape(
        max_model_len=1024,
        kv_tokens=least_kv + (0 if outgrows else rng.choice([0, 300, 1000, 20_000])),
        block_size=rng.choice([48, 64] if kind == "hybrid" else [8, 16, 32]),
        hybrid=kind == "hybrid",
        window=96 if kind == "window" else None,
    )
    by_priority, slot_count = rng.random() < 0.5, rng.randint(2, 4)
    arrivals = [
        Arrival(
            length=rng.randint(*rng.choice(lengths)),
            output=rng.choice([10, 80, 120] if outgrows else [1, 2, 5, 15]),
            step=rng.randint(0, 12),
            priority=rng.randint(0, 2) * by_priority,
            family=rng.choice([None, None, 1, 1, 2]),
            abort_after=rng.choice([None] * 6 + [1, 3, 9]),
        )
        for _ in range(rng.randint(5, 14))
    ]
    return Scenario(
        shape,
        budget=rng.choice([70, 100, 128, 257]),
        seqs=rng.choice([16, 16, 4, 2]),
        arrivals=tuple(arrivals),
        slots=slot_count,
        long_slots=rng.randint(1, slot_count),
        threshold=rng.choice([0, 100, 400]),
        # From a target that decodes alone miss, to one that never binds.
        target_ms=rng.choice([5, 9, 50]),
        caching=kind == "hybrid" or rng.random() < 0.67,
        by_priority=by_priority,
        overlapped=rng.random() < 0.5,
        stages=rng.choice([1, 1, 2, 2 if outgrows else 4]),
        throttle_every=rng.choice([1, 1, 1, 2, 3]),
    )


def with_a_drafter(rng, draw=crowded):
    scenario = replace(draw(rng), drafter=True, stages=1, overlapped=rng.random() < 0.7)
    acceptance = rng.choice([0, 0.3, 0.7, 1])
    # With several modules, vLLM's own cuts leave some of a hybrid model's prompts stuck.
    methods = [m for m in DRAFT_METHODS if not (scenario.shape.hybrid and m == "multi-module-mtp")]
    return replace(scenario, draft_method=rng.choice(methods), acceptance=acceptance)


def timed_with_a_drafter(rng):
    return with_a_drafter(rng, timed)


def with_a_drain(rng):
    return replace(crowded(rng), drain_at=rng.randint(1, 12))


def with_a_host_tier(rng):
    """Prompts come back after the device has evicted them, and after the tier has."""
    scenario = crowded(rng)
    shape = replace(scenario.shape, kv_tokens=min(scenario.shape.kv_tokens, 2400))
    return replace(
        scenario,
        shape=shape,
        arrivals=_sessions(rng, rng.randint(3, 6), scenario.by_priority, pause_s=0.1),
        caching=True,
        stages=1,
        tier_tokens=rng.choice([1500, 4000, 20_000]),
    )


def with_holding(rng):
    """More sessions than the cache holds, so that cold prompts are held back."""
    scenario = with_a_host_tier(rng)
    return replace(
        scenario,
        arrivals=_sessions(rng, rng.randint(5, 7), scenario.by_priority, pause_s=0.1),
        tier_tokens=rng.choice([0, 0, 2500]),
        cold_wait_s=rng.choice([0.15, 0.4, 3]),
    )


def with_classes(rng, draw=crowded):
    """Flex work, and targets of a request's own. Half of the servers refuse the late."""
    scenario, shed_late = draw(rng), rng.random() < 0.5
    usual_ms = scenario.target_ms

    def ask(arrival):
        return replace(
            arrival,
            flex=rng.random() < 0.35,
            ttft_ms=rng.choice([None, None, None, 3 * usual_ms, 30 * usual_ms]),
            itl_ms=rng.choice([None, None, None, None, usual_ms / 2, 2 * usual_ms]),
        )

    return replace(
        scenario,
        arrivals=tuple(map(ask, scenario.arrivals)),
        ttft_ms=10 * usual_ms if shed_late or rng.random() < 0.5 else None,
        shed_late=shed_late,
    )


def timed_with_classes(rng):
    return with_classes(rng, timed)


def with_tenants(rng):
    draw = rng.choice([crowded, with_classes, with_a_drafter, with_a_drain, with_holding])
    scenario = draw(rng)
    arrivals = (replace(a, tenant=rng.choice([None, *"aaaabc"])) for a in scenario.arrivals)
    return replace(
        scenario, arrivals=tuple(arrivals), tenant_weights=rng.choice(["a=1", "a=0.3,b=4"])
    )


def with_tenants_backlogs(rng):
    """Each sends all of its work at once, in prompts of its own usual length."""
    arrivals = []
    for tenant in rng.choice(["ab", "abc"]):
        usual = rng.choice([300, 600, 1000])
        lengths = (rng.randint(usual // 2, usual) for _ in range(25_000 // usual))
        arrivals += [Arrival(length, rng.choice([1, 3]), tenant=tenant) for length in lengths]
    return Scenario(
        ModelShape(1024, 100_000, block_size=128),
        budget=2048,
        seqs=rng.choice([8, 64]),
        arrivals=tuple(arrivals),
        target_ms=None,
        slowdown=30,
        overlapped=rng.random() < 0.5,
        tenant_weights=rng.choice(["a=1", "a=3", "a=0.5,b=2"]),
    )


def with_a_flood(rng):
    """Short prompts keep the cache, or the steps, from a long one for as long as it lets them."""
    scenario = crowded(rng)
    # Each holds an eighth of the cache for three steps, or takes most of a step.
    length, output = rng.choice([(110, 3), (250, 1)])
    shorts = [Arrival(length, output, step=step) for step in range(330)]
    arrivals = (*shorts[:4], Arrival(rng.randint(800, 900), 1, step=4), *shorts[4:])
    return Scenario(
        ModelShape(1024, 1024 if output > 1 else 20_000),
        budget=257,
        seqs=16,
        arrivals=arrivals,
        target_ms=rng.choice([None, 50]),
        overlapped=scenario.overlapped,
    )


def timed_without_a_target(rng):
    return replace(timed(rng), target_ms=None)


def classes_without_a_target(rng):
    return replace(with_classes(rng, rng.choice([crowded, crowded, with_holding])), target_ms=None)


def with_live_changes(rng):
    """Every policy follows every other, on any of the servers and traffic above."""
    draws = [crowded, with_a_drafter, with_a_drain, with_a_host_tier, with_holding, with_holding]
    scenario = with_classes(rng, rng.choice(draws))
    least = max(64, scenario.seqs * (1 + 3 * scenario.drafter))
    last_step = 40 if scenario.arrivals[0].session is None else 120
    changes = [
        Change(
            step,
            policy := rng.choice(["stock", "slots", "adaptive", "adaptive"]),
            rng.choice([scenario.budget, rng.randint(least, scenario.budget)]),
            shed_late=policy == "adaptive" and rng.random() < 0.3,
            cold_wait_s=rng.choice([None, 0.15, 3]) if policy == "adaptive" else None,
        )
        for step in (0, *sorted(rng.sample(range(1, last_step), rng.randint(2, 8))))
    ]
    return replace(scenario, changes=tuple(changes), ttft_ms=10 * scenario.target_ms)


def with_images(rng):
    """Or, on a pooling model, prompts that are never followed by a decode."""
    scenario, pooling = crowded(rng), rng.random() < 0.3

    def show_images(arrival):
        offsets = [at for at in (rng.randint(0, 20), 230, 295) if at + 60 <= arrival.length]
        images = [(rng.choice("abcd"), at, 60) for at in offsets if rng.random() < 0.6]
        return replace(arrival, images=tuple(images), output=1 if pooling else arrival.output)

    return replace(
        scenario,
        arrivals=tuple(map(show_images, scenario.arrivals)),
        encoder_tokens=rng.choice([60, 130, 1000]),
        whole_images=rng.random() < 0.5 and not scenario.shape.hybrid,
        pooling=pooling,
    )


def with_a_video_among_photos(rng):
    """The video fills the encoder cache, so vLLM declines the photos until it has been read."""
    video = Arrival(900, 1, images=(("video", rng.choice([0, 20]), 860),))
    photos = (
        Arrival(90, 2, rng.randint(1, 6), images=((str(number), rng.choice([0, 20]), 60),))
        for number in range(rng.randint(3, 14))
    )
    scenario = replace(crowded(rng), shape=ModelShape(1024, 20_000), seqs=16, throttle_every=1)
    return replace(scenario, arrivals=(video, *photos), by_priority=False, encoder_tokens=900)


def timed(rng, slowdowns=(3, 10, 30)):
    """A slow machine under a stream of short prompts and a few long ones, so that time binds."""
    slowdown, by_priority = rng.choice(slowdowns), rng.random() < 0.25
    cost, load = SMOOTH.cost.scaled(slowdown), rng.choice([0.3, 0.6, 0.8, 0.95])
    count, usual = 60, rng.choice([400, 1000])
    longs = rng.sample(range(8, 30), rng.randint(1, 3))
    arrivals, now = [], 0.0
    for number in range(count):
        length = rng.randint(5000, 8000) if number in longs else rng.randint(usual // 2, 2 * usual)
        output, priority = rng.choice([2, 5, 10, 25]), rng.randint(0, 1) * by_priority
        arrivals.append(Arrival(length, output, seconds=round(now, 3), priority=priority))
        if number not in longs:
            now += rng.uniform(0, 2) * cost.alone_seconds(length) / load
    hybrid = rng.random() < 0.2
    kv_tokens = rng.choice([9500, 13_000, 100_000]) + 3000 * hybrid
    return Scenario(
        ModelShape(8192, kv_tokens, block_size=128, hybrid=hybrid),
        budget=rng.choice([8192, 16_384]),
        seqs=rng.choice([64, 64, 6]),
        arrivals=tuple(arrivals),
        target_ms=slowdown * rng.choice([6, 15, 25, 25, 50]),
        slowdown=slowdown,
        by_priority=by_priority,
        overlapped=rng.random() < 0.5,
    )


def on_a_gpu(rng, draw):
    scenario = draw(rng)
    return replace(
        scenario,
        largest_graph=rng.choice([128, 512] if scenario.budget > 512 else [32, 64]),
        launch_ms=rng.uniform(8, 60),
        compile_s=rng.choice([0, 0, 3]),
        has_workers=rng.random() < 0.3,
        overlapped=rng.random() < 0.85,
    )


def crowded_on_a_gpu(rng):
    return on_a_gpu(rng, rng.choice([crowded, with_a_drafter, with_classes, with_images]))


def timed_on_a_gpu(rng):
    """Small and fast models too, and no target half of the time."""
    scenario = on_a_gpu(rng, partial(timed, slowdowns=(0.2, 0.2, 1, 3)))
    return replace(scenario, target_ms=rng.choice([None, scenario.target_ms]))


def _sessions(rng, count, by_priority, pause_s):
    arrivals = []
    for session in range(count):
        length, step = rng.randint(450, 640), rng.randint(0, 20)
        family, priority = rng.choice([None, 1]), rng.randint(0, 1) * by_priority
        for _ in range(rng.randint(2, 5)):
            output, pause = rng.choice([1, 5, 20]), round(rng.uniform(0, pause_s), 3)
            abort_after = rng.choice([None] * 12 + [1, 2, 5])
            arrivals.append(
                Arrival(length, output, step, pause, priority, family, abort_after, session)
            )
            length += output + rng.randint(1, 70)
    return tuple(arrivals)
