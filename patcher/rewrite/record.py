"""The revert record that a patched tree carries."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from patcher.rewrite.errors import TreeConflict

FORMAT = 1
POLICY_FOLDER = "_prefill"
STATE_FOLDER = ".vllm-prefill"
RECORD_FILE = f"{STATE_FOLDER}/record.json"
ORIGINALS_FOLDER = f"{STATE_FOLDER}/originals"
# Tells an edited patched file from a reinstalled stock one. Never proof of the patch.
MARK = "Patched by vllm-prefill"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class FileRecord:
    """Digests of one file. None means that the file does not exist in that state."""

    original: str | None
    patched: str | None
    # What an older version of this tool wrote, in case an upgrade is cut short.
    earlier: str | None = None


@dataclass(frozen=True)
class Record:
    tool_version: str
    # Digest of the rules and the policy files: equal for tools that patch alike.
    fingerprint: str
    files: dict[str, FileRecord]
    edits_made: dict[str, list[int]] = field(default_factory=dict)
    # The reason, by feature.
    left_out: dict[str, str] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        fields = {"format": FORMAT, **asdict(self)}
        if not self.left_out:
            del fields["left_out"]
        return json.dumps(fields, indent=1).encode() + b"\n"


def read_record(package: Path) -> Record | None:
    path = package / RECORD_FILE
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise TreeConflict(
                f"{path} has format {fields['format']!r}, from a newer vllm-prefill: "
                "upgrade this tool, or revert with that one"
            )
        files = {_inside(name): FileRecord(**entry) for name, entry in fields["files"].items()}
        edits_made = {name: list(made) for name, made in fields["edits_made"].items()}
        left_out = {name: str(reason) for name, reason in fields.get("left_out", {}).items()}
        return Record(fields["tool_version"], fields["fingerprint"], files, edits_made, left_out)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TreeConflict(
            f"the revert record {path} is damaged ({error!r}). {how_to_start_over(package)}"
        ) from error


def read_original(package: Path, name: str, original: str) -> bytes:
    path = package / ORIGINALS_FOLDER / original
    if not path.is_file() or digest(content := path.read_bytes()) != original:
        raise TreeConflict(
            f"the saved original of vllm/{name} is lost or damaged, so the patch can be neither "
            f"reverted nor upgraded. {how_to_start_over(package)}"
        )
    return content


def how_to_start_over(package: Path) -> str:
    return (
        "To start over, reinstall vLLM (with pip's --force-reinstall --no-deps), delete "
        f"{package / POLICY_FOLDER} and {package / STATE_FOLDER} if they remain, and patch again."
    )


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name} is outside the package")
    return name
