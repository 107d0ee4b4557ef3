"""A setting that the tuner can run and remember."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from patcher.policy.values import Value
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import KNOBS, Knob
from patcher.serve.knobs.vllm_flags import Flags

POLICIES = ("stock", "adaptive", "slots")  # The simplest to run first.


@dataclass(frozen=True)
class Candidate:
    key: tuple[str, ...]
    settings: Settings = field(compare=False)
    flags: Flags = field(compare=False)

    @classmethod
    def of(cls, settings: Settings, flags: Flags | None = None) -> "Candidate":
        # A profile's value may yield where the user's own is refused, so the two differ.
        present = (setting for knob in KNOBS if (setting := settings.get(knob)))
        key = [f"{s.knob.name} {s.value} {s.explicit}" for s in present]
        key += sorted(f"{name} {value}" for name, value in (flags or {}).items())
        return cls(tuple(key), settings, flags or {})

    @classmethod
    def explicit(cls, values: Mapping[Knob, Value], flags: Flags | None = None) -> "Candidate":
        return cls.of(resolve({knob.name: value for knob, value in values.items()}, {}), flags)

    @property
    def policy(self) -> str:
        return self.settings.policy

    @property
    def knobs(self) -> dict[str, Value]:
        return {k.name: setting.value for k in KNOBS if (setting := self.settings.get(k))}

    @property
    def complexity(self) -> tuple[int, int]:
        return POLICIES.index(self.policy), len(self.key)


STOCK_DEFAULTS = Candidate.explicit({})
