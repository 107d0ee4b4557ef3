"""The outcome of planning a fleet."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from patcher.lab.results.summary import Summary
from patcher.policy.values import Value

FORMAT = 1


@dataclass(frozen=True)
class Option:
    """The smallest fleet found for one GPU and one policy."""

    gpu: str
    policy: str
    gpus: int
    tensor_parallel_size: int
    data_parallel_size: int  # Ranks of an MoE model, which share its experts.
    replicas: int
    routing: str | None  # None for one replica.
    max_model_len: int
    knobs: dict[str, Value]
    vllm_flags: Mapping[str, object]
    cost_per_hour: float | None
    summary: Summary
    inside_targets_if_slower: float | None = None  # Only for the best, once the search ends.


@dataclass(frozen=True)
class Plan:
    options: list[Option]  # The best first.
    fp8_options: list[Option]  # Smaller, but an fp8 KV cache changes the model's output.
    ruled_out: list[str]
    share: float
    slowdown: float
    simulations: int
    interrupted: bool

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "times": "modelled", **asdict(self)}
