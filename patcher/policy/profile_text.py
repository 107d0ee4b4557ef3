"""Reads a profile's knobs, for the commands and for a running server alike."""

import difflib

import yaml

from .knobs import LIVE_KNOBS
from .values import Value, clean

FORMAT = 1
PARSERS = {knob.name: knob.parser for knob in LIVE_KNOBS}


def values_in(root: yaml.Node | None) -> dict[str, Value]:
    """Raises ValueError with the rest of a sentence about the file."""
    entries = _entries(root) if root else {}
    if (version := entries.pop("format", str(FORMAT))) != str(FORMAT):
        raise ValueError(
            f"sets format to {version!r}, and this version of vllm-prefill reads only "
            f"format {FORMAT}; upgrade it, or correct the file"
        )
    values = {}
    for name, text in entries.items():
        if name not in PARSERS:
            close = difflib.get_close_matches(name.lower(), PARSERS, n=1)
            fix = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(PARSERS)}"
            raise ValueError(f"has the unknown key {name!r}; {fix}")
        if text not in ("", "~", "null"):
            try:
                values[name] = PARSERS[name](clean(text))
            except ValueError as expected:
                raise ValueError(f"sets {name} to {text!r}; set it to {expected}") from None
    return values


def _entries(root: yaml.Node) -> dict[str, str]:
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("must hold `knob: value` lines")
    entries: dict[str, str] = {}
    for key, value in root.value:
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise ValueError(f"must hold `knob: value` lines; see line {key.start_mark.line + 1}")
        name = key.value.replace("-", "_")
        if name in entries:
            raise ValueError(f"sets {name} twice; remove one")
        entries[name] = value.value
    return entries
