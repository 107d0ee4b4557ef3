"""Finds or builds a Python that has vLLM's dependencies."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from patcher.errors import UserError
from patcher.lab.engine.wheels import cache_folder, locked
from patcher.rewrite.record import digest

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
# Where these import, the rest of vLLM's dependencies almost surely do.
_TELLTALES = ("torch", "msgspec", "xgrammar")


def find_interpreter() -> Path:
    if all(importlib.util.find_spec(name) for name in _TELLTALES):
        return Path(sys.executable)
    if not (_environment() / "ready").exists():
        raise UserError(
            "this runs vLLM's own scheduler, and vLLM is not installed. "
            "Run `vllm-prefill setup` once; it needs no GPU."
        )
    return _environment() / "bin/python"


def set_up_interpreter() -> Path:
    """Builds an environment of its own in the cache, unless one can be found."""
    try:
        return find_interpreter()
    except UserError:
        folder = _environment()
    install = [str(folder / "bin/python"), "-m", "pip", "install", "-r", str(REQUIREMENTS)]
    try:
        with locked(folder):
            subprocess.run([sys.executable, "-m", "venv", str(folder)], check=True)
            subprocess.run(install, check=True, stdout=sys.stderr)
            (folder / "ready").touch()
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"could not install vLLM's dependencies in {folder}: {error}") from error
    return find_interpreter()


def _environment() -> Path:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return cache_folder() / f"python{python}-{digest(REQUIREMENTS.read_bytes())[:12]}"
