"""Import the heavier, optional dependencies with a clear error where they are missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from patcher.errors import UserError


@contextmanager
def needs_analysis_extra(purpose: str) -> Iterator[None]:
    """Wrap the import statements that pull in a package of the `analysis` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "patcher").partition(".")[0]
        if package == "patcher":
            raise
        raise UserError(
            f"{purpose} needs {package}, which is not installed. "
            'In the vllm-prefill checkout, run: pip install ".[analysis]"'
        ) from error
