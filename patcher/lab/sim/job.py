"""What goes to a worker, and what comes back."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from patcher.lab.results.record import RequestResult
from patcher.lab.results.targets import Targets
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.routing import DEFAULT_ROUTING
from patcher.lab.workload.trace import Trace
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import KNOBS

MOST_REPLICAS = 256  # Each has an object for every KV block.


@dataclass(frozen=True)
class Window:
    """Which steps to record: `count` of them, from `start_s`."""

    start_s: float = 0.0
    count: int = 20
    request: str | None = None  # If given, no earlier than when this one is sent.


@dataclass(frozen=True)
class Job:
    trace: Trace
    machine: Machine
    # Passed to vLLM's EngineArgs, so any of its scheduling options may be among them.
    arguments: Mapping[str, object] = field(default_factory=dict)
    patched: bool = False
    window: Window | None = None
    # Counts decode batches by size and by KV blocks of this many tokens.
    decode_block_size: int | None = None
    # Data-parallel ranks of an MoE model. Each has a scheduler, and waits for the slowest.
    lock_step_ranks: int = 1
    replicas: int = 1
    routing: str = DEFAULT_ROUTING
    # Ends the run, cutting off the rest, once this many requests have missed these targets.
    give_up: tuple[Targets, int] | None = None
    # Faster, and nearly the same: a policy or a host tier misses some repeated steps.
    rough: bool = False


def job_for(trace: Trace, machine: Machine, settings: Settings, **arguments: object) -> Job:
    """Runs what `serve` would. Without a policy that is the unpatched source."""
    patched = settings.policy != "stock"
    chosen = {
        knob: setting
        for knob in KNOBS
        if (setting := settings.get(knob)) and (patched or not knob.patch_only)
    }
    arguments |= {knob.argument: setting.value for knob, setting in chosen.items()}
    if patched:
        from_profile = (knob.argument for knob, setting in chosen.items() if not setting.explicit)
        arguments["prefill_profile_knobs"] = ",".join(from_profile)
    return Job(trace, machine, arguments, patched)


@dataclass(frozen=True)
class Chunk:
    request: str
    tokens: int
    context: int
    prompt_tokens: int


@dataclass(frozen=True)
class StepRecord:
    number: int
    scheduled_s: float
    duration_s: float
    decodes: int
    chunks: list[Chunk]
    # The policy's reason for each prompt that got nothing. Stock gives none.
    passed_over: dict[str, str | None]


@dataclass
class Run:
    results: list[RequestResult]
    budget: int
    steps: int = 0
    step_records: list[StepRecord] = field(default_factory=list)
    decode_batches: Counter[tuple[int, int]] = field(default_factory=Counter)
    computed_tokens: int = 0  # In all steps, decodes too.
    recomputed_tokens: int = 0  # Those that a request computed again after a preemption.
    warnings: list[str] = field(default_factory=list)  # What the policy logged.
    policy_metrics: Counter[str] = field(default_factory=Counter)  # Its totals on /metrics.
    routed: list[int] = field(default_factory=list)  # The requests sent to each replica.
    gave_up: bool = False
