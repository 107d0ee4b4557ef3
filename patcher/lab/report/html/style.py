"""What the figures share."""

import html
from collections.abc import Iterable, Sequence
from itertools import cycle
from math import ceil
from typing import TypeVar

import plotly.graph_objects as go

from patcher.lab.report.text import printable
from patcher.lab.results.tuning import DEFAULTS

_Item = TypeVar("_Item")

# Okabe and Ito's palette, which colour-blind readers can tell apart.
GREY, BLUE, RED, GREEN = "#6b7280", "#0072b2", "#d55e00", "#009e73"
PINK, ORANGE, SKY = "#cc79a7", "#e69f00", "#56b4e9"
# A browser draws this many marks without a pause.
MOST_MARKS = 15_000
LOG_AXIS = {"type": "log", "tickformat": "~s", "minorloglabels": "complete", "dtick": "D2"}


def literal(text: str) -> str:
    """Plotly reads tags and entities in its labels."""
    return html.escape(printable(text), quote=False)


def colours(names: Iterable[str]) -> dict[str, str]:
    """The baseline is grey."""
    palette = cycle((BLUE, RED, GREEN, PINK, ORANGE, SKY))
    return {name: GREY if name in ("stock", DEFAULTS) else next(palette) for name in names}


def thinned(items: Sequence[_Item]) -> Sequence[_Item]:
    return items[:: _stride(len(items))]


def thinning_note(requests: int) -> str:
    stride = _stride(requests)
    return f" One request in {stride:,} is drawn." if stride > 1 else ""


def styled(figure: go.Figure, height: int = 300) -> go.Figure:
    return figure.update_layout(
        template="plotly_white",
        height=height,
        margin={"l": 60, "r": 20, "t": 36, "b": 46},
        font={"family": "system-ui, sans-serif", "size": 12},
        legend={"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"},
        hoverlabel={"namelength": -1},
    ).update_annotations(font_size=13)


def _stride(count: int) -> int:
    return max(1, ceil(count / MOST_MARKS))
