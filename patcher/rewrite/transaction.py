"""Changes a set of files so that a kill or a full disk never leaves one half-written."""

import contextlib
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from patcher.rewrite.bytecode import drop_bytecode
from patcher.rewrite.errors import WriteFailed

STAGING_FOLDER = ".vllm-prefill-staging"


@contextlib.contextmanager
def locked(package: Path, *, exclusive: bool) -> Iterator[None]:
    """Locks the folder itself, which needs no write access and leaves nothing behind."""
    descriptor = os.open(package, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder; see docs/patch.md.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def commit(package: Path, changes: Mapping[str, bytes | None]) -> None:
    """Gives each file its new content, or deletes it for None, in the order given.

    Everything that needs disk space happens first, in a staging folder. The files are then
    renamed into place, so a link into a package cache is replaced and never written through.
    """
    staging = package / STAGING_FOLDER
    replaced: list[tuple[Path, Path]] = []
    created: list[Path] = []
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        for index, (name, content) in enumerate(changes.items()):
            _stage(package, name, content, staging / f"{index}.new", staging / f"{index}.old")
        for index, (name, content) in enumerate(changes.items()):
            target = package / name
            drop_bytecode(target)
            if content is None:
                target.unlink(missing_ok=True)
            else:
                _make_folders(target.parent, package, created)
                (staging / f"{index}.new").replace(target)
            replaced.append((target, staging / f"{index}.old"))
            _sync_folder(target.parent)
    except OSError as error:
        outcome = _roll_back(replaced, created)
        where = error.filename2 or error.filename or package
        raise WriteFailed(f"could not write {where}: {error.strerror}. {outcome}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _stage(package: Path, name: str, content: bytes | None, new: Path, old: Path) -> None:
    target = package / name
    if not target.parent.resolve().is_relative_to(package):
        raise WriteFailed(
            f"{target.parent} links to a folder outside {package}, which others may share. "
            "Install a real copy of vLLM. Nothing changed."
        )
    if target.exists():
        try:
            os.link(target, old, follow_symlinks=False)
        except OSError:
            shutil.copy2(target, old, follow_symlinks=False)
    if content is None:
        return
    with new.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    _copy_permissions(target if target.exists() else package / "__init__.py", new)


def _make_folders(folder: Path, package: Path, created: list[Path]) -> None:
    if not folder.is_dir():
        _make_folders(folder.parent, package, created)
        folder.mkdir()
        created.append(folder)
    if not any(folder.iterdir()):  # new, or left by a run that was killed before this line
        _copy_permissions(package, folder)


def _copy_permissions(model: Path, path: Path) -> None:
    """The server's user must be able to read the result, whatever the patcher's umask."""
    status = model.stat()
    with contextlib.suppress(PermissionError):
        os.chown(path, status.st_uid, status.st_gid)
    path.chmod(stat.S_IMODE(status.st_mode))


def _sync_folder(folder: Path) -> None:
    """Makes the order of renames survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _roll_back(replaced: list[tuple[Path, Path]], created: list[Path]) -> str:
    try:
        for target, old in reversed(replaced):
            if os.path.lexists(old):
                old.replace(target)
            else:
                target.unlink(missing_ok=True)
        for folder in reversed(created):
            folder.rmdir()
    except OSError as error:
        return f"Undoing it failed too ({error.strerror}): fix the cause, then run this again."
    return "Nothing changed."
