"""The vLLM releases that `make matrix` covers, and how versions compare."""

import re

TESTED_RELEASES = (
    "0.24.0",
    "0.25.0",
    "0.25.1",
    "0.26.0",
    "0.27.0",
    "0.27.1",
    "0.28.0",
    "0.29.0",
    "0.30.0",
    "0.31.0",
    "0.32.0",
    "0.33.0",
    "0.34.0",
    "0.35.0",
    "0.36.0",
)
_RELEASE = re.compile(r"(\d+)\.(\d+)\.(\d+)(\.\d+)?(\.post\d+)?(\+.*)?")


def is_tested(version: str) -> bool:
    """A local suffix such as +cpu or +rocm names a build of the same source."""
    return version.partition("+")[0] in TESTED_RELEASES


def release_number(version: str) -> tuple[int, ...] | None:
    """None for a development build or a candidate, whose number does not say what it holds."""
    found = _RELEASE.fullmatch(version)
    return tuple(map(int, found.groups()[:3])) if found else None


def reaches(version: str, release: str | None) -> bool:
    """Whether `version` is known to be that release or a later one."""
    number, threshold = release_number(version), release_number(release or "")
    return number is not None and threshold is not None and number >= threshold
