"""What this version of the tool puts into vLLM."""

from collections.abc import Iterable
from pathlib import Path

from patcher import policy
from patcher.rewrite.record import POLICY_FOLDER, digest
from patcher.rewrite.rules import RULES

__all__ = ["POLICY_FOLDER", "fingerprint", "policy_files"]

FEATURES_FILE = f"{POLICY_FOLDER}/left_out.py"
_LEFT_OUT = "LEFT_OUT: tuple[str, ...] = {!r}\n"


def policy_files(left_out: Iterable[str] = ()) -> dict[str, bytes]:
    """The policy's source, by path inside the vllm package, told which features it lacks."""
    root = Path(policy.__file__).parent
    files = {
        f"{POLICY_FOLDER}/{path.relative_to(root).as_posix()}": path.read_bytes()
        for path in sorted(root.rglob("*.py"))
    }
    if features := tuple(sorted(left_out)):
        before, line, after = files[FEATURES_FILE].partition(_LEFT_OUT.format(()).encode())
        assert line, f"{FEATURES_FILE} lacks the line that the patch fills in"
        files[FEATURES_FILE] = before + _LEFT_OUT.format(features).encode() + after
    return files


def fingerprint() -> str:
    return digest(repr((RULES, policy_files())).encode())
