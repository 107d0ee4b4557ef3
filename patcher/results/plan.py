"""The outcome of planning a fleet."""

from dataclasses import asdict, dataclass
from typing import Any

from patcher.policy.values import Value
from patcher.results.summary import Summary

FORMAT = 1


@dataclass(frozen=True)
class Option:
    """The smallest fleet found for one GPU and one policy."""

    gpu: str
    policy: str
    gpus: int
    tensor_parallel_size: int
    replicas: int
    routing: str | None  # None for one replica.
    max_model_len: int
    knobs: dict[str, Value]
    cost_per_hour: float | None
    summary: Summary
    inside_targets_if_slower: float | None = None  # None if the search was stopped first.


@dataclass(frozen=True)
class Plan:
    options: list[Option]  # The best first.
    ruled_out: list[str]
    share: float
    slowdown: float
    simulations: int
    interrupted: bool

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "times": "modelled", **asdict(self)}
