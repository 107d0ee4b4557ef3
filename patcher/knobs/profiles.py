"""Profiles: YAML files of default knob values, shipped by name or given by path."""

import difflib
from pathlib import Path

import yaml

from patcher.errors import UserError
from patcher.knobs.table import LIVE_KNOBS, TRIAL, Knob
from patcher.policy.values import Value
from patcher.yaml_file import read_nodes

FORMAT = 1
STOCK = "stock"
VARIABLE = "PROFILE"


def shipped_profiles() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel carries the profiles inside the package; a checkout has them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_profile(name_or_path: str) -> dict[Knob, Value]:
    values = read_profile(_find(name_or_path), f"{VARIABLE} {name_or_path}")
    if TRIAL in values:
        raise UserError(
            f"{VARIABLE} {name_or_path} sets {TRIAL.name}, which only a live profile may; "
            f"remove it, and set {TRIAL.variable}"
        )
    return values


def read_profile(path: Path, where: str) -> dict[Knob, Value]:
    """`where` names the file in errors."""
    entries = _read_entries(path, where)
    if (version := entries.pop("format", str(FORMAT))) != str(FORMAT):
        raise UserError(
            f"{where} has format {version!r}, and this version of vllm-prefill reads only "
            f"format {FORMAT}; upgrade it, or correct the file"
        )
    knobs = {knob.name: knob for knob in LIVE_KNOBS}
    values = {}
    for key, text in entries.items():
        if key not in knobs:
            close = difflib.get_close_matches(key.lower(), knobs, n=1)
            fix = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(knobs)}"
            raise UserError(f"{where} has the unknown key {key!r}; {fix}")
        if text not in ("", "~", "null"):
            values[knobs[key]] = knobs[key].parse(text, f"{key} in {where}")
    return values


def _find(name_or_path: str) -> Path:
    if "/" in name_or_path or name_or_path.endswith((".yaml", ".yml")):
        return Path(name_or_path)
    shipped = shipped_profiles()
    if name_or_path not in shipped:
        raise UserError(
            f"{VARIABLE} is {name_or_path!r}; set it to {', '.join(shipped)}, "
            "or the path of a YAML file"
        )
    return shipped[name_or_path]


def _read_entries(path: Path, where: str) -> dict[str, str]:
    root = read_nodes(path, where)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{where} must hold `knob: value` lines")
    entries: dict[str, str] = {}
    for key, value in root.value:
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise UserError(f"{where}, line {key.start_mark.line + 1}: write `knob: value`")
        name = key.value.replace("-", "_")
        if name in entries:
            raise UserError(f"{where} sets {name} twice; remove one")
        entries[name] = value.value
    return entries
