"""Works out what state a tree is in. Reads only."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from patcher import __version__
from patcher.errors import UserError
from patcher.rewrite.bytecode import has_stale_bytecode
from patcher.rewrite.edits import CORE, RETIRED_FILES
from patcher.rewrite.evidence import rules_without_evidence
from patcher.rewrite.install import Install
from patcher.rewrite.payload import POLICY_FOLDER, fingerprint, policy_files
from patcher.rewrite.record import MARK, FileRecord, Record, digest, read_record
from patcher.rewrite.releases import reaches
from patcher.rewrite.rules import RULES_BY_FILE


class State(StrEnum):
    PATCHED = "patched"
    UNPATCHED = "unpatched"
    PARTIAL = "partial"
    EDITED = "edited"
    OTHER_VERSION = "other-version"
    # Runs as it should, but its saved originals are gone.
    IRREVERSIBLE = "irreversible"


@dataclass(frozen=True)
class Status:
    state: State
    record: Record | None = None
    problems: list[str] = field(default_factory=list)
    # Files whose content this tool wrote, and may therefore replace or delete.
    ours: frozenset[str] = frozenset()

    @property
    def patched(self) -> bool:
        return self.state is State.PATCHED

    @property
    def left_out(self) -> dict[str, str]:
        """The features that a patched tree lacks, each with the reason."""
        return self.record.left_out if self.record and self.patched else {}


def inspect(install: Install) -> Status:
    package = install.package
    record = read_record(package)
    recorded = record.files if record else {}
    policy = policy_files(record.left_out if record else ())
    contents = {name: read_file(package, name) for name in (*RULES_BY_FILE, *policy, *recorded)}

    ours = frozenset(name for name, entry in recorded.items() if _wrote(entry, contents[name]))
    edited = [
        f"vllm/{name} " + ("was edited after patching" if record else "has no revert record")
        for name, content in contents.items()
        if content is not None and name not in ours and _came_from_a_patch(name, content)
    ]
    if edited:
        return Status(State.EDITED, record, edited, ours)
    if record is None or not any(recorded[name].original for name in ours):
        return Status(State.UNPATCHED, record, ours=ours)
    if record.fingerprint != fingerprint():
        problem = (
            f"patched by vllm-prefill {record.tool_version}, "
            f"whose patch differs from this one's ({__version__})"
        )
        return Status(State.OTHER_VERSION, record, [problem], ours)
    problems = _gaps(package, record, contents, policy) or _rules_missing(
        install.version, record, contents
    )
    return Status(State.PARTIAL if problems else State.PATCHED, record, problems, ours)


def read_file(package: Path, name: str) -> bytes | None:
    try:
        return (package / name).read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read {package / name}: {error.strerror}") from error


def _wrote(entry: FileRecord, content: bytes | None) -> bool:
    found = None if content is None else digest(content)
    return found not in (None, entry.original) and found in (entry.patched, entry.earlier)


def _came_from_a_patch(name: str, content: bytes) -> bool:
    signs = (MARK.encode(), f"vllm.{POLICY_FOLDER}".encode())
    return name.startswith(f"{POLICY_FOLDER}/") or any(sign in content for sign in signs)


def _gaps(
    package: Path, record: Record, contents: dict[str, bytes | None], policy: dict[str, bytes]
) -> list[str]:
    expected = {name: entry.patched for name, entry in record.files.items()}
    expected |= {name: digest(content) for name, content in policy.items()}
    problems = []
    for name, wanted in expected.items():
        content = contents[name]
        if (None if content is None else digest(content)) != wanted:
            problems.append(f"vllm/{name} is {'missing' if content is None else 'not patched'}")
        elif content is not None and has_stale_bytecode(package / name, content):
            problems.append(f"stale bytecode would run in place of vllm/{name}")
    return problems


def _rules_missing(version: str, record: Record, contents: dict[str, bytes | None]) -> list[str]:
    problems = []
    for name, rules in RULES_BY_FILE.items():
        due = [
            rule
            for rule in rules
            if (rule.feature == CORE or rule.feature not in record.left_out)
            and not reaches(version, rule.fixed_in)
        ]
        if due and (contents[name] is not None or name not in RETIRED_FILES):
            missing = rules_without_evidence(contents[name] or b"", due, record.edits_made)
            problems += [f"rule {rule} is not in vllm/{name}" for rule in missing]
    return problems
