"""What a list of `vllm serve` arguments says, its `--config` file included."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patcher.errors import UserError
from patcher.serve.knobs.table import Knob, negated
from patcher.serve.launch.flags import Flag, find_flags
from patcher.yaml_file import read_values


@dataclass(frozen=True)
class Arguments:
    typed: list[Flag]
    from_file: list[Flag]
    false_keys: list[str]
    """Keys that the file sets to `false`."""

    def uses(self, name: str) -> list[Flag]:
        """Every use of a flag, weakest first."""
        return [flag for flag in self.from_file + self.typed if flag.name == name]

    def value(self, name: str) -> str | None:
        uses = self.uses(name)
        if uses and not uses[-1].values:
            raise UserError(f"{name} needs a value")
        return uses[-1].values[0] if uses else None

    def switch(self, name: str) -> bool | None:
        """Whether the flag or its `--no-` form came last, if either came."""
        uses = [flag for flag in self.from_file + self.typed if flag.name in (name, negated(name))]
        if valued := [flag.name for flag in uses if flag.values]:
            raise UserError(f"{valued[0]} takes no value; write {name} or {negated(name)}")
        return uses[-1].name == name if uses else None

    def given(self, knob: Knob) -> str | bool | None:
        return self.switch(knob.flag) if knob.is_switch else self.value(knob.flag)

    def json_object(self, name: str) -> dict[str, object]:
        """The top level of a JSON flag. What is malformed is left for vLLM to report."""
        uses = [flag for flag in self.uses(name) if flag.values]
        # As in vLLM, dotted keys replace the whole object instead of adding to it.
        if dotted := {flag.key: _json(flag.values[0]) for flag in uses if flag.key}:
            return dotted
        whole = _json(uses[-1].values[0]) if uses else None
        return whole if isinstance(whole, dict) else {}


def read_arguments(words: Sequence[str], directory: Path = Path()) -> Arguments:
    """Read the arguments of a server whose working directory is `directory`."""
    typed = find_flags(words)
    files = [flag for flag in typed if flag.name == "--config"]
    if not files:
        return Arguments(typed, [], [])
    if len(files) > 1 or not files[0].values:
        raise UserError("--config takes one YAML file, once")
    config = _load_config(directory / files[0].values[0])
    file_words = [word for key, value in config.items() for word in _as_words(key, value)]
    false_keys = [str(key) for key, value in config.items() if value is False]
    return Arguments(typed, find_flags(file_words), false_keys)


def _load_config(path: Path) -> dict[object, object]:
    if path.suffix not in (".yaml", ".yml"):
        raise UserError(f"--config {path}: vLLM reads only files named .yaml or .yml")
    config = read_values(path, f"--config {path}")
    if not isinstance(config, dict):
        raise UserError(f"--config {path} must hold `flag: value` lines")
    return config


def _as_words(key: object, value: object) -> list[str]:
    """The arguments that vLLM makes of one entry in the file."""
    if value is False or value == []:
        return []
    if value is True:
        return [f"--{key}"]
    if isinstance(value, list):
        return [f"--{key}", *map(str, value)]
    return [f"--{key}", json.dumps(value, default=str) if isinstance(value, dict) else str(value)]


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text
