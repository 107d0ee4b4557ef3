"""Failures of `patch`, each with its documented exit code."""

from patcher.errors import UserError


class TreeConflict(UserError):
    """The tree is not as this tool left it, and going on would destroy something."""

    exit_code = 3


class UnsupportedSource(UserError):
    """A rule does not fit this vLLM. Nothing was written."""

    exit_code = 4


class WriteFailed(UserError):
    """The tree could not be written. Nothing changed."""

    exit_code = 5
