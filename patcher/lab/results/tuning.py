"""The outcome of `tune`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from patcher.lab.results.frontier import Point, frontier
from patcher.lab.results.reported import ReportedRun

FORMAT = 1
TUNED, DEFAULTS, CURRENT = "tuned", "stock defaults", "current"


def best_of(policy: str) -> str:
    return f"best {policy}"


@dataclass(frozen=True, kw_only=True)
class Contender(ReportedRun):
    """The summary is at the trace's own rate. The values are the objective's."""

    vllm_flags: Mapping[str, object]
    value: float
    value_if_slower: float | None
    value_if_faster: float | None

    def as_json(self) -> dict[str, object]:
        own = {k: v for k, v in vars(self).items() if k not in ("summary", "results")}
        return {**own, **self.summary}


@dataclass(frozen=True)
class Tuning:
    objective: str
    share: float
    contenders: dict[str, Contender]  # The winner first.
    fragile: Contender | None  # Better than the winner, but only if the cost model is right.
    meets_targets: bool
    stretch: float | None  # What the limits must be multiplied by for the winner to hold the share.
    unsaturated: bool  # The winner held the share at the highest rate tried.
    completed_per_s: float | None  # By the winner at its highest rate, for the rate objective.
    current_is_as_good: bool
    current_refused: str | None
    tried: list[Point]
    refusals: dict[str, int]
    simulations: int
    interrupted: bool

    @property
    def winner(self) -> Contender:
        return self.contenders[TUNED]

    @property
    def has_winner(self) -> bool:
        """Where every setting scores nothing, the nearest miss is no evidence."""
        return self.winner.value > 0

    def as_json(self) -> dict[str, object]:
        plain = {k: v for k, v in vars(self).items() if k not in ("contenders", "tried")}
        return {
            "format": FORMAT,
            "times": "modelled",
            **plain,
            "stock_is_as_good": self.winner.policy == "stock",
            "fragile": self.fragile.as_json() if self.fragile else None,
            "runs": [{"name": name, **each.as_json()} for name, each in self.contenders.items()],
            "frontier": [asdict(point) for point in frontier(self.tried)],
            "has_winner": self.has_winner,
        }
