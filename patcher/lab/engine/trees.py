"""Stock and patched copies of vLLM, cached. The user's own install is only ever read."""

import shutil
from pathlib import Path

from patcher.lab.engine.wheels import cached, copy_tree, is_useful
from patcher.rewrite import operations
from patcher.rewrite.install import Install, find_install
from patcher.rewrite.payload import fingerprint
from patcher.rewrite.record import digest


def patched_tree(stock: Path) -> Path:
    def build(folder: Path) -> None:
        operations.patch(find_install(copy_tree(stock, folder)))

    return cached(f"trees/{stock.name}-patched-{fingerprint()[:12]}", build)


def reverted_copy(install: Install) -> Path:
    """Stock vLLM, from an install that may be patched."""

    def leave_out(folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        return [
            path.name
            for path in paths
            if path.name == "__pycache__"
            or not (path.is_dir() or (path.exists() and is_useful(path.name, path.stat().st_size)))
        ]

    def build(folder: Path) -> None:
        # Plain copies, so that a read-only install gives a tree that can be reverted.
        shutil.copytree(
            install.package, folder / "vllm", ignore=leave_out, copy_function=shutil.copyfile
        )
        for path in folder.rglob("*"):
            if path.is_dir():
                path.chmod(0o755)
        operations.revert(find_install(folder))

    sources = sorted(install.package.rglob("*.py"))
    state = digest(repr([(path, path.stat().st_mtime_ns) for path in sources]).encode())
    return cached(f"trees/installed-{state[:12]}", build)
