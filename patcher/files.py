"""Write an output file whole or not at all, and never over another unasked."""

import os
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
    check_writable(path, overwrite=overwrite)
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        file = draft.open("x", encoding="utf-8", newline="\n")
        try:
            with file:
                file.writelines(f"{line}\n" for line in lines)
            check_writable(path, overwrite=overwrite)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
