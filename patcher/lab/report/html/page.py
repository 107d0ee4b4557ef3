"""Turn headings, tables and figures into one file that loads nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from patcher import __version__
from patcher.lab.report.text import printable


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    figure: go.Figure | None = None
    table: Sequence[Sequence[str]] = ()  # The first row is the header.


def render_page(
    title: str,
    badge: str,
    lines: Sequence[str],
    sections: Sequence[Section],
    verdict: Sequence[str] = (),
) -> str:
    scripts = [get_plotlyjs(), _asset("draw.js")]
    # The page's policy lets these scripts run and no other, and forbids every request.
    hashes = [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts]
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters["figure_json"] = _figure_json
    return environment.from_string(_asset("page.html")).render(
        title=title,
        badge=badge,
        verdict=verdict,
        lines=lines,
        sections=sections,
        scripts=map(Markup, scripts),
        hashes=hashes,
        version=__version__,
    )


def _figure_json(figure: go.Figure) -> Markup:
    # Without a "<", nothing in the data can end its script element.
    return Markup(figure.to_json().replace("<", "\\u003c"))


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")
