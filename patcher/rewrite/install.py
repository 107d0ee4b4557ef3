"""Finds the vLLM to work on, without importing it."""

import importlib.machinery
import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from patcher.errors import UserError

UNKNOWN_VERSION = "unknown"
_VERSION_LINE = re.compile(r"^__version__\s*=.*?['\"]([^'\"]+)['\"]", re.MULTILINE)


@dataclass(frozen=True)
class Install:
    package: Path
    version: str
    # Further copies on the path, which this one shadows.
    others: tuple[Path, ...] = ()


def find_install(root: Path | None = None) -> Install:
    """The vLLM at `root` (the package or its parent), or the one `import vllm` would load."""
    if root is not None:
        for package in (root / "vllm", root):
            if _is_vllm(package):
                return Install(package.resolve(), _version(package))
        raise UserError(f"no vLLM in {root}: give the vllm package or the folder that holds it")
    packages = _importable_packages()
    if not packages:
        raise UserError(
            f"no vLLM is installed for {sys.executable}: "
            "run this with vLLM's interpreter, or pass --root DIR"
        )
    return Install(packages[0], _version(packages[0]), tuple(packages[1:]))


def _importable_packages() -> list[Path]:
    # The first look-up also asks import hooks, which is how editable installs are found.
    specs = [importlib.util.find_spec("vllm")]
    specs += [importlib.machinery.PathFinder.find_spec("vllm", [entry]) for entry in sys.path]
    # Resolve the folder, not the file: uv may link each file into its cache.
    folders = (Path(spec.origin).parent.resolve() for spec in specs if spec and spec.origin)
    return [folder for folder in dict.fromkeys(folders) if _is_vllm(folder)]


def _is_vllm(folder: Path) -> bool:
    try:
        return (folder / "__init__.py").is_file() and (folder / "envs.py").is_file()
    except OSError as error:
        raise UserError(f"cannot read {folder}: {error.strerror}") from error


def _version(package: Path) -> str:
    try:
        found = _VERSION_LINE.search((package / "_version.py").read_text(errors="replace"))
    except OSError:
        found = None
    if found:
        return found[1]
    for metadata in sorted(package.resolve().parent.glob("vllm-*.dist-info")):
        return metadata.stem.removeprefix("vllm-")
    return UNKNOWN_VERSION
