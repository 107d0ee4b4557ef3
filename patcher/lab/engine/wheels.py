"""Official vLLM wheels, unpacked into a cache without their GPU binaries."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra

_BINARY_SUFFIXES = (".so", ".cubin", ".a")
# Kernels' data and headers, and the Rust front end.
_LARGEST_USEFUL_FILE = 4 * 2**20


def cache_folder() -> Path:
    if chosen := os.environ.get("PREFILL_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-prefill"


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's folder `name`, built on first use. It appears whole or not at all."""
    target = cache_folder() / name
    if target.is_dir():
        return target
    try:
        with locked(target), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            if not target.is_dir():
                folder = Path(scratch, "build")
                folder.mkdir()
                build(folder)
                folder.rename(target)
    except OSError as error:
        raise UserError(
            f"cannot prepare {target}: {error}. Set PREFILL_CACHE_DIR to a writable folder."
        ) from error
    return target


def is_useful(name: str, size: int) -> bool:
    """Whether a file of vLLM's is needed to run its scheduler."""
    return size <= _LARGEST_USEFUL_FILE and not name.endswith(_BINARY_SUFFIXES)


def stock_tree(version: str) -> Path:
    """A folder that holds the release's `vllm` package and its metadata. Never change it."""
    if not re.fullmatch(r"\d+(\.\w+)+", version):
        raise UserError(f"{version!r} is not a vLLM version such as 0.35.0")

    def build(folder: Path) -> None:
        with download(f"vllm=={version}") as wheel:
            wanted = [m for m in wheel.infolist() if is_useful(m.filename, m.file_size)]
            wheel.extractall(folder, wanted)

    return cached(f"trees/vllm-{version}", build)


@contextlib.contextmanager
def download(requirement: str) -> Iterator[zipfile.ZipFile]:
    print(f"Downloading {requirement} ...", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "requirement.txt")  # the only way to give pip a hash
        listing.write_text(requirement)
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        # Only the Python files are used, so the Linux wheel serves on any machine.
        command += ["--platform=manylinux_2_28_x86_64", "-r", str(listing), "-d", folder]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise UserError(f"could not download {requirement}: {cause}")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            yield wheel


def copy_tree(source: Path, target: Path) -> Path:
    """A copy that the patcher may change. Hard links suffice, as it replaces files."""

    def link_or_copy(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copy2(old, new)

    shutil.copytree(source, target, copy_function=link_or_copy, dirs_exist_ok=True)
    return target


def locked(target: Path) -> contextlib.AbstractContextManager[object]:
    with needs_analysis_extra("preparing a copy of vLLM"):
        from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(target.with_name(f"{target.name}.lock"))
