"""Knob values, each with the place it came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from patcher.policy.config import policy_of
from patcher.policy.values import Value
from patcher.serve.knobs.environ import read_variable
from patcher.serve.knobs.table import Knob


class Source(StrEnum):
    COMMAND_LINE = "command line"
    ENVIRONMENT = "environment"
    PROFILE = "profile"


@dataclass(frozen=True)
class Setting:
    knob: Knob
    value: Value
    source: Source

    @property
    def explicit(self) -> bool:
        return self.source is not Source.PROFILE

    def __str__(self) -> str:
        return f"{self.knob.variable}={self.value} ({self.source})"


@dataclass
class Settings:
    """The values in force. A knob that is absent keeps vLLM's own default."""

    by_knob: dict[Knob, Setting] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was overridden or adjusted, and why, for the user to read."""
    profile: str | None = None
    warnings: list[str] = field(default_factory=list)
    """What is unlikely to do what the user meant, with the fix."""

    def get(self, knob: Knob) -> Setting | None:
        return self.by_knob.get(knob)

    def value(self, knob: Knob) -> Value | None:
        return setting.value if (setting := self.get(knob)) else None

    def values(self) -> dict[str, Value]:
        """The values by knob name, as in a profile. vLLM's name is `Knob.argument`."""
        return {knob.name: setting.value for knob, setting in self.by_knob.items()}

    @property
    def policy(self) -> str:
        """The policy these values turn on: stock, slots or adaptive."""
        return policy_of(self.values())

    def adjust(self, setting: Setting, value: Value, cause: object) -> None:
        """Change a profile's value so that it agrees with `cause`."""
        if value != setting.value:
            self.by_knob[setting.knob] = replace(setting, value=value)
            self.notes.append(f"{setting} becomes {value} because of {cause}")

    def drop(self, setting: Setting, cause: object) -> None:
        del self.by_knob[setting.knob]
        self.notes.append(f"{setting} is left out because of {cause}")


def read_explicit(
    knobs: Iterable[Knob], command_line: Mapping[str, object], environ: Mapping[str, str]
) -> Settings:
    """The values that the user gave: the command line's, then the environment's."""
    settings = Settings()
    for knob in knobs:
        setting = None
        if text := read_variable(environ, knob.variable):
            setting = Setting(knob, knob.parse(text, knob.variable), Source.ENVIRONMENT)
        if (given := command_line.get(knob.name)) is not None:
            value = knob.parse(str(given), f"{knob.flag} ({knob.variable})")
            if setting and setting.value != value:
                settings.notes.append(f"{setting} is overridden by {knob.flag} {value}")
            setting = Setting(knob, value, Source.COMMAND_LINE)
        if setting:
            settings.by_knob[knob] = setting
    return settings
