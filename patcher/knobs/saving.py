"""Save knob values as a profile, or into a `.env` file."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from patcher.errors import UserError
from patcher.files import check_writable, write_text
from patcher.knobs import profiles
from patcher.knobs.env_file import EnvFile
from patcher.knobs.table import KNOBS


def is_profile(path: Path) -> bool:
    return path.suffix in (".yaml", ".yml")


def as_variables(knobs: Mapping[str, object]) -> dict[str, str | None]:
    """Variables that give these knobs and no other. None marks those that must be unset."""
    values = {k.variable: str(knobs[k.name]) if k.name in knobs else None for k in KNOBS}
    # Compose has a default profile, which would fill in the knobs that are unset here.
    return {profiles.VARIABLE: profiles.STOCK, **values}


def check_savable(path: Path, *, overwrite: bool) -> None:
    if path.is_file() and not overwrite and not is_profile(path):
        raise UserError(f"{path} exists; pass --force to change its knob lines, and no others")
    check_writable(path, overwrite=overwrite)
    if not is_profile(path):
        EnvFile(path)
    elif path.exists():
        try:
            profiles.load_profile(str(path))
        except UserError as error:
            raise UserError(f"{path} is not a profile, so it is not replaced: {error}") from None


def save_knobs(path: Path, knobs: Mapping[str, object], *, overwrite: bool) -> None:
    check_savable(path, overwrite=overwrite)
    if is_profile(path):
        text = yaml.safe_dump({"format": profiles.FORMAT, **knobs}, sort_keys=False)
    else:
        text = EnvFile(path).changed(as_variables(knobs))
    write_text(path, [text], overwrite=overwrite)
