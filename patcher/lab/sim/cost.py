"""How long a step takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import expm1

from patcher.lab.engine.shape import ModelShape
from patcher.lab.sim.curve import Curve
from patcher.lab.sim.effects import Effects
from patcher.policy.vllm_view.graphs import Graphs


@dataclass(frozen=True)
class CostModel:
    """Each part of a step is bound by compute or by memory, whichever is slower."""

    step_overhead_ms: float
    weight_read_ms: float
    per_token_us: float
    per_attention_pair_ns: float
    per_cached_token_ns: float
    # Beside a prefill, some attention kernels no longer split a decode's context among cores.
    mixed_step_per_context_token_ns: float = 0.0
    # Outside the steps: see `FrontEnd`.
    front_end_per_token_us: float = 0.0
    request_latency_ms: float = 0.0
    # Work that reading the weights does not hide, such as all-reduces and an MoE's routing.
    serial_per_token_us: float = 0.0
    per_request_us: float = 0.0
    # Reading every routed expert, and reading those that one token reaches.
    expert_read_ms: float = 0.0
    expert_read_per_token_us: float = 0.0
    # The host's time to launch a step that has no CUDA graph. No such step ends sooner.
    launch_ms: float = 0.0
    # Measured, and added to the rest: it usually stands in for the weights and the tokens.
    curve: Curve | None = None

    @property
    def coefficients(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name != "curve"}

    def step_seconds(self, tokens: Iterable[int], context: Iterable[int], padded: int = 0) -> float:
        """On the device, for requests that each add `tokens` to a `context` in the cache."""
        per_pair, per_cached = self.per_attention_pair_ns, self.per_cached_token_ns
        total = requests = longest_decode = 0
        has_prefill = False
        attention_ns = 0.0
        for new, old in zip(tokens, context, strict=True):
            total += new
            requests += 1
            compute, read = per_pair * new * (old + new / 2), per_cached * (old + new)
            attention_ns += compute if compute > read else read
            if new > 1:
                has_prefill = True
            elif old > longest_decode:
                longest_decode = old
        if has_prefill:
            attention_ns += self.mixed_step_per_context_token_ns * longest_decode
        return self.layers_seconds(padded or total, requests) + attention_ns / 1e9

    def whole_step_seconds(
        self, tokens: Sequence[int], context: Iterable[int], graphs: Graphs
    ) -> float:
        """With its padding and its launch, in a run of steps like it."""
        total = sum(tokens)
        seconds = self.step_seconds(tokens, context, graphs.round_up(total))
        has_graph = graphs.cover(total, total > len(tokens))
        return seconds if has_graph else max(seconds, self.launch_ms / 1e3)

    def layers_seconds(self, tokens: float, requests: float) -> float:
        """All of a step but its attention."""
        ms = self.step_overhead_ms + max(self.weight_read_ms, self.per_token_us * tokens / 1e3)
        ms += (self.serial_per_token_us * tokens + self.per_request_us * requests) / 1e3
        if every_ms := self.expert_read_ms:  # Tokens share more experts as the batch grows.
            ms -= every_ms * expm1(-self.expert_read_per_token_us * tokens / 1e3 / every_ms)
        if self.curve:
            ms += self.curve.ms_at(tokens)
        return ms / 1e3

    def alone_seconds(self, prompt_tokens: int) -> float:
        """The TTFT of a prompt computed in one step on an idle server."""
        outside = self.request_latency_ms / 1e3 + self.front_end_per_token_us * prompt_tokens / 1e6
        return outside + self.step_seconds([prompt_tokens], [0])

    def scaled(self, factor: float) -> "CostModel":
        """The same machine, `factor` times slower."""
        slower = {name: factor * value for name, value in self.coefficients.items()}
        return CostModel(**slower, curve=self.curve and self.curve.scaled(factor))


class DefaultGraphs(StrEnum):
    """Which CUDA graphs vLLM captures on a device when the capture size is unset."""

    NONE = "none"
    BY_SEQUENCES = "by_sequences"  # Up to twice as many tokens as sequences, and 512 at most.
    COARSE_GRID = "coarse_grid"  # Up to 8,192 tokens for any sequences: Blackwell, from 0.36.0.


@dataclass(frozen=True)
class Machine:
    """A model on a device."""

    name: str
    cost: CostModel
    shape: ModelShape
    # What vLLM would choose on this device when the knobs are unset.
    default_budget: int = 8192
    default_sequences: int = 256
    effects: Effects = field(default_factory=Effects)
    # For the host-memory tier. Both are summed over a replica's GPUs.
    kv_bytes_per_token: int = 131_072
    host_link_gb_per_s: float = 25.0
    default_graphs: DefaultGraphs = DefaultGraphs.BY_SEQUENCES


# Roughly an 8B dense model in bfloat16 on one H100. The launch time is an assumption.
REFERENCE = Machine("reference", CostModel(1.5, 5.7, 24.6, 1.05, 47.0, launch_ms=30), ModelShape())
# The same without the launch time, so that a step's time is a smooth curve of its size.
SMOOTH = Machine("reference-smooth", replace(REFERENCE.cost, launch_ms=0), ModelShape())
REFERENCE_HYBRID = Machine(
    "reference-hybrid", REFERENCE.cost, ModelShape(hybrid=True, block_size=1072)
)
BUILT_IN = {machine.name: machine for machine in (REFERENCE, REFERENCE_HYBRID, SMOOTH)}
