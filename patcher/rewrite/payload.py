"""What this version of the tool puts into vLLM."""

from pathlib import Path

from patcher import policy
from patcher.rewrite.record import digest
from patcher.rewrite.rules import RULES

POLICY_FOLDER = "_prefill"


def policy_files() -> dict[str, bytes]:
    """The policy's source, by path inside the vllm package."""
    sources = sorted(Path(policy.__file__).parent.glob("*.py"))
    return {f"{POLICY_FOLDER}/{path.name}": path.read_bytes() for path in sources}


def fingerprint() -> str:
    return digest(repr((RULES, policy_files())).encode())
