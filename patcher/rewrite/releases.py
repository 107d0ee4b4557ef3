"""The vLLM releases that `make matrix` covers."""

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
)


def is_tested(version: str) -> bool:
    """A local suffix such as +cpu or +rocm names a build of the same source."""
    return version.partition("+")[0] in TESTED_RELEASES
