"""Failures of `patch`, each with its documented exit code."""

from patcher.errors import UserError
from patcher.rewrite.edits import Rule


class TreeConflict(UserError):
    """The tree is not as this tool left it, and going on would destroy something."""

    exit_code = 3


class UnsupportedSource(UserError):
    """A rule does not fit this vLLM. Nothing was written."""

    exit_code = 4


class Misfit(Exception):
    """One rule does not fit. Its feature decides whether that stops the patch."""

    def __init__(self, rule: Rule, reason: str) -> None:
        super().__init__(f"rule {rule.name} does not fit vllm/{rule.file}: {reason}")
        self.rule = rule


class WriteFailed(UserError):
    """The tree could not be written. Nothing changed."""

    exit_code = 5
