"""Self-contained HTML pages, drawn with Plotly."""

from patcher.extras import needs_analysis_extra

with needs_analysis_extra("--html"):
    import jinja2  # noqa: F401
    import numpy  # noqa: F401
    import plotly  # noqa: F401
