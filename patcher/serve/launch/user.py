"""Let vLLM run under a user id that the image does not know, as on OpenShift."""

import os
import pwd
import tempfile
from pathlib import Path

from patcher.errors import UserError


def fit_to_user(environ: dict[str, str]) -> list[str]:
    """Give such a user a name and a home to keep caches in, and say what was set."""
    try:
        known_home = pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        known_home = None
    changes = {}
    # vLLM and PyTorch call getpass.getuser(), which tries these before the passwd file.
    if known_home is None and not any(map(environ.get, ("LOGNAME", "USER", "LNAME", "USERNAME"))):
        changes["USER"] = "vllm"
    home = Path(environ.get("HOME") or known_home or "/")
    # A known user's real home stays even if it is read-only: it may hold settings.
    if (known_home is None or home == Path("/")) and not os.access(home, os.W_OK):
        changes["HOME"] = _new_home()
        if os.access(models := home / ".cache/huggingface", os.R_OK) and "HF_HOME" not in environ:
            changes["HF_HOME"] = str(models)
    environ |= changes
    shown = ", ".join(f"{name}={value}" for name, value in changes.items())
    return [f"user {os.getuid()} has no account of its own here, so {shown}"] if changes else []


def _new_home() -> str:
    try:
        return tempfile.mkdtemp(prefix="vllm-home-")
    except OSError:
        raise UserError(
            f"user {os.getuid()} can write neither to its home nor to /tmp, and vLLM needs "
            "caches; set HOME to a writable volume"
        ) from None
