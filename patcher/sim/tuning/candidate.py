"""A setting that the tuner can run and remember."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from patcher.knobs.resolve import resolve
from patcher.knobs.settings import Settings
from patcher.knobs.table import KNOBS, Knob
from patcher.policy.values import Value


@dataclass(frozen=True)
class Candidate:
    key: tuple[str, ...]
    settings: Settings = field(compare=False)

    @classmethod
    def of(cls, settings: Settings) -> "Candidate":
        # A profile's value may yield where the user's own is refused, so the two differ.
        present = (setting for knob in KNOBS if (setting := settings.get(knob)))
        return cls(tuple(f"{s.knob.name} {s.value} {s.explicit}" for s in present), settings)

    @classmethod
    def explicit(cls, values: Mapping[Knob, Value]) -> "Candidate":
        return cls.of(resolve({knob.name: value for knob, value in values.items()}, {}))

    @property
    def policy(self) -> str:
        return self.settings.policy

    @property
    def knobs(self) -> dict[str, Value]:
        return {k.name: setting.value for k in KNOBS if (setting := self.settings.get(k))}


STOCK_DEFAULTS = Candidate.explicit({})
