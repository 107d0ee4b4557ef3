"""Read one environment variable."""

from collections.abc import Mapping

from patcher.policy.values import clean


def read_variable(environ: Mapping[str, str], variable: str) -> str | None:
    """The variable's cleaned value. An empty variable counts as unset."""
    return clean(environ.get(variable, "")) or None
