"""Profiles: YAML files of default knob values, shipped by name or given by path."""

import codecs
from pathlib import Path

from patcher.errors import UserError
from patcher.policy import profile_text
from patcher.policy.values import Value
from patcher.serve.knobs.table import BY_NAME, TRIAL, Knob
from patcher.yaml_file import read_nodes

FORMAT = profile_text.FORMAT
STOCK = "stock"
VARIABLE = "PROFILE"
_BLANK = b" \t\r\n\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16


def shipped_profiles() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[2]
    # A wheel carries the profiles inside the package; a checkout has them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_profile(name_or_path: str) -> dict[Knob, Value]:
    values = read_profile(path := _find(name_or_path), f"{VARIABLE} {name_or_path}")
    if not values and not path.read_bytes().strip(_BLANK):
        raise UserError(
            f"{VARIABLE} {name_or_path} is empty; fill it in, or set {VARIABLE}={STOCK}"
        )
    if TRIAL in values:
        raise UserError(
            f"{VARIABLE} {name_or_path} sets {TRIAL.name}, which only a live profile may; "
            f"remove it, and set {TRIAL.variable}"
        )
    return values


def read_profile(path: Path, where: str) -> dict[Knob, Value]:
    """`where` names the file in errors."""
    try:
        values = profile_text.values_in(read_nodes(path, where))
    except ValueError as fault:
        raise UserError(f"{where} {fault}") from None
    return {BY_NAME[name]: value for name, value in values.items()}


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
