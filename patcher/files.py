"""Write an output file whole or not at all, and never over another unasked."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from patcher.errors import UserError


def check_writable(path: Path, *, overwrite: bool) -> None:
    """Fail now, rather than after the work whose result goes to `path`."""
    if path.exists() and not path.is_file():
        raise UserError(f"cannot write {path}: it is not a regular file")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists; choose another name, or pass --force to replace it")
    if not os.access(path.resolve().parent, os.W_OK):
        raise UserError(f"cannot write {path}: its folder is missing or read-only")


def write_lines(path: Path, lines: Iterable[str], *, overwrite: bool) -> None:
    write_text(path, (f"{line}\n" for line in lines), overwrite=overwrite)


def write_text(path: Path, pieces: Iterable[str], *, overwrite: bool) -> None:
    check_writable(path, overwrite=overwrite)
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        file = draft.open("x", encoding="utf-8", errors="surrogateescape", newline="")
        try:
            with file:
                _match_owner(target, file.fileno())
                file.writelines(pieces)
            check_writable(path, overwrite=overwrite)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def _match_owner(target: Path, draft: int) -> None:
    """A replaced file keeps its owner and mode: it may hold secrets.

    A new file of root's goes to its folder's owner, as a container's output should.
    """
    exists = target.exists()
    model = (target if exists else target.parent).stat()
    if exists or os.geteuid() == 0:
        with contextlib.suppress(OSError):  # not every user and file system can
            os.fchown(draft, model.st_uid, model.st_gid)
    if exists:
        os.fchmod(draft, stat.S_IMODE(model.st_mode))
