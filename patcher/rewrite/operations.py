"""Patch, check, diff and revert."""

import difflib
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from patcher import __version__
from patcher.rewrite.errors import TreeConflict
from patcher.rewrite.install import Install
from patcher.rewrite.payload import POLICY_FOLDER, fingerprint
from patcher.rewrite.plan import Files, Plan, plan_patch
from patcher.rewrite.record import (
    ORIGINALS_FOLDER,
    RECORD_FILE,
    STATE_FOLDER,
    FileRecord,
    Record,
    digest,
    how_to_start_over,
    read_original,
)
from patcher.rewrite.rules import RULES_BY_FILE
from patcher.rewrite.status import State, Status, inspect, read_file
from patcher.rewrite.transaction import STAGING_FOLDER, commit, locked
from patcher.rewrite.uninstall_list import update_uninstall_list


def check(install: Install) -> Status:
    with locked(install.package, exclusive=False):
        return _with_originals_checked(install.package, inspect(install))


def patch(install: Install) -> tuple[Status, list[str]]:
    """Patches, repairs or upgrades the tree. Returns its status and the files written."""
    package = install.package
    with locked(package, exclusive=True):
        status = _inspect_unedited(install)
        if status.patched:
            _tidy(package, status.record)
            return _with_originals_checked(package, status), []
        stock = _stock_files(package, status)
        plan = plan_patch(stock, install.version)
        record = _record(package, status, stock, plan)
        originals: Files = {
            f"{ORIGINALS_FOLDER}/{digest(content)}": content
            for name in record.files
            if (content := stock.get(name)) is not None
        }
        changes = {name: plan.files[name] for name in record.files}
        # The record goes in before any file that it describes.
        commit(package, originals | {RECORD_FILE: record.to_bytes()} | changes)
        _tidy(package, record)
        return inspect(install), list(changes)


def revert(install: Install) -> tuple[Status, list[str]]:
    """Restores stock vLLM byte for byte. Returns its status and the files restored or deleted."""
    package = install.package
    with locked(package, exclusive=True):
        status = _inspect_unedited(install)
        changes: Files = {}
        if status.record is not None:
            stock = _stock_files(package, status)
            # Importers first, so that vLLM still starts if this is cut short.
            names = reversed(status.record.files)
            changes = {name: stock[name] for name in names if name in status.ours}
            commit(package, changes | {RECORD_FILE: None})
        _tidy(package, None)
        return inspect(install), list(changes)


def diff(install: Install) -> tuple[Status, str, dict[str, str]]:
    """The whole patch as a unified diff against stock, applied or not, and what it leaves out."""
    with locked(install.package, exclusive=False):
        status = _inspect_unedited(install)
        stock = _stock_files(install.package, status)
    plan = plan_patch(stock, install.version)
    lines = (line for name, new in plan.files.items() for line in _diff(name, stock.get(name), new))
    return status, "".join(lines), plan.left_out


def _inspect_unedited(install: Install) -> Status:
    status = inspect(install)
    if status.state is State.EDITED:
        raise TreeConflict(
            "; ".join(status.problems) + ". Nothing was written. If you made edits, undo them. "
            f"{how_to_start_over(install.package)}"
        )
    return status


def _with_originals_checked(package: Path, status: Status) -> Status:
    try:
        if status.patched:
            _stock_files(package, status)
    except TreeConflict as lost:
        return replace(status, state=State.IRREVERSIBLE, problems=[str(lost)])
    return status


def _stock_files(package: Path, status: Status) -> Files:
    stock = {name: read_file(package, name) for name in RULES_BY_FILE}
    for name, entry in (status.record.files if status.record else {}).items():
        if name in status.ours:
            stock[name] = read_original(package, name, entry.original) if entry.original else None
    return stock


def _record(package: Path, status: Status, stock: Files, plan: Plan) -> Record:
    def digest_of(content: bytes | None) -> str | None:
        return None if content is None else digest(content)

    files = {
        name: FileRecord(
            original=digest_of(stock.get(name)),
            patched=digest_of(content),
            earlier=digest_of(read_file(package, name)) if name in status.ours else None,
        )
        for name, content in plan.files.items()
        if content != stock.get(name) or name in status.ours
    }
    return Record(__version__, fingerprint(), files, plan.edits_made, plan.left_out)


def _tidy(package: Path, record: Record | None) -> None:
    """Removes what no longer serves. Failing to is harmless, and the next run tries again."""
    shutil.rmtree(package / STAGING_FOLDER, ignore_errors=True)
    if record is None:
        shutil.rmtree(package / STATE_FOLDER, ignore_errors=True)
    # A folder without source would still import, as an empty package.
    for folder in sorted((package / POLICY_FOLDER).glob("**/"), reverse=True):
        if folder.name != "__pycache__" and all(p.name == "__pycache__" for p in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
    update_uninstall_list(package)


def _diff(name: str, before: bytes | None, after: bytes | None) -> Iterator[str]:
    def lines(content: bytes | None) -> list[str]:
        return (content or b"").decode(errors="replace").splitlines(keepends=True)

    old_name = "/dev/null" if before is None else f"a/vllm/{name}"
    return difflib.unified_diff(lines(before), lines(after), old_name, f"b/vllm/{name}")
