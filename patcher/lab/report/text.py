"""Plain text for terminals."""

import textwrap
from collections.abc import Sequence

from patcher.extras import needs_analysis_extra

MISSING = "-"


def printable(text: str) -> str:
    """Escape control characters, so that text from a file or a server cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def paragraph(text: str) -> str:
    """Wrapped only at spaces, so that a flag or a command can be copied whole."""
    return textwrap.fill(printable(text), 100, break_on_hyphens=False, break_long_words=False)


def format_number(value: float | None) -> str:
    """Three significant digits or more, and no exponent."""
    if value is None:
        return MISSING
    decimals = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f}"


def format_rate(per_s: float | None) -> str:
    """Keeps three significant digits below 1 too."""
    return f"{per_s:#.3g}" if per_s and 0.0001 <= per_s < 1 else format_number(per_s)


def format_share(share: float | None) -> str:
    """A percentage that reads 0 or 100 only if it is exactly that."""
    if share is None:
        return MISSING
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Columns under a rule: the first `left` are aligned left, the others right."""
    with needs_analysis_extra("printing a table"):
        from tabulate import tabulate  # Late: `patch` and `serve` run without it.

    titles, *cells = [[printable(cell) for cell in r] for r in (header, *rows)]
    aligned = ["left" if column < left else "right" for column in range(len(header))]
    return tabulate(
        cells, titles, colalign=aligned, disable_numparse=True, preserve_whitespace=True
    )
