"""Patched copies of stock trees, cached by the patch that they hold."""

from pathlib import Path

from patcher.engine.wheels import cached, copy_tree
from patcher.rewrite import operations
from patcher.rewrite.install import find_install
from patcher.rewrite.payload import fingerprint


def patched_tree(stock: Path) -> Path:
    def build(folder: Path) -> None:
        operations.patch(find_install(copy_tree(stock, folder)))

    return cached(f"trees/{stock.name}-patched-{fingerprint()[:12]}", build)
