"""Each request's wait, prefill and decode: a row for each request, a panel for each run.

A phase is the area between two step curves. That is one shape, where bars would be thousands.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from plotly.subplots import make_subplots

from patcher.lab.report.html.style import BLUE, ORANGE, SKY, literal, styled, thinned
from patcher.lab.results import RequestResult

_VIEWS = ("since the run began", "since the request arrived")
# In a run this many times longer than a request, rows on the run's clock are too short to see.
_LONG_RUN = 15


def timeline_figure(runs: Mapping[str, Sequence[RequestResult]], times: str) -> go.Figure:
    figure = make_subplots(
        cols=len(runs),
        shared_xaxes="all",
        shared_yaxes=True,
        horizontal_spacing=0.06 / len(runs),
        subplot_titles=[literal(name) for name in runs],
    )
    shown = [thinned(sorted(results, key=lambda r: r.arrival_s)) for results in runs.values()]
    edges = [_edges(results) for results in shown]
    first = edges[0]
    active = int(first[3].max(initial=0) > _LONG_RUN * np.ptp(first, axis=0).mean())
    for column, (results, edge) in enumerate(zip(shown, edges, strict=True), start=1):
        for view, seconds in enumerate((edge, edge - edge[0])):
            for shape in _shapes(results, seconds):
                shape.update(meta=view, visible=view == active, legendgroup=shape.name)
                shape.showlegend = column == 1 and shape.name is not None
                figure.add_trace(shape, row=1, col=column)
    buttons = [
        {"label": label, "args": [{"visible": [shape.meta == view for shape in figure.data]}]}
        for view, label in enumerate(_VIEWS)
    ]
    menu = {"type": "buttons", "direction": "right", "buttons": buttons, "active": active}
    figure.update_xaxes(title=f"Seconds ({times})", rangemode="tozero")
    figure.update_yaxes(autorange="reversed", showticklabels=False, showgrid=False, zeroline=False)
    figure.update_yaxes(title="Requests, in order of arrival", col=1)
    return styled(figure, 400).update_layout(
        updatemenus=[menu | {"x": 0.5, "xanchor": "center", "y": 1.1, "yanchor": "bottom"}],
        margin_t=70,
        legend={"traceorder": "normal", "itemclick": False, "itemdoubleclick": False},
        hovermode="y",
    )


def _edges(results: Sequence[RequestResult]) -> NDArray[np.float64]:
    """Arrival, first step, first token and last token. A phase not reached has no length."""
    moments = [(r.arrival_s, r.scheduled_s, r.first_token_s, r.finish_s) for r in results]
    return np.fmax.accumulate(np.array(moments, dtype=float).T)


def _shapes(results: Sequence[RequestResult], seconds: NDArray[np.float64]) -> Iterator[go.Scatter]:
    # A client cannot see when the wait ends.
    sees_wait = any(result.scheduled_s is not None for result in results)
    phases = [(1, "wait", ORANGE), (2, "prefill", BLUE)] if sees_wait else []
    phases = [*(phases or [(2, "wait and prefill", BLUE)]), (3, "decode", SKY)]
    steps = {"y0": 0, "mode": "lines", "line": {"width": 0, "shape": "vh", "simplify": False}}
    # The last value repeats, to give the last row its height.
    curves = np.column_stack([seconds, seconds[:, -1]]).astype("f4")
    yield go.Scatter(x=curves[0], hoverinfo="skip", **steps)
    for edge, name, colour in phases:
        yield go.Scatter(
            x=curves[edge], name=name, fill="tonextx", fillcolor=colour, hoverinfo="skip", **steps
        )
    labels = [_label(result) for result in results]
    rows = {"y0": 0.5, "mode": "lines", "line_width": 0, "line_color": BLUE}
    yield go.Scatter(x=curves[2, :-1], text=labels, hoverinfo="text", **rows)
    if failed := [row for row, result in enumerate(results) if result.failed]:
        yield go.Scatter(
            x=curves[3, failed],
            y=np.array(failed) + 0.5,
            name="failed",
            mode="markers",
            marker={"symbol": "x", "color": "black"},
            hoverinfo="skip",
        )


def _label(result: RequestResult) -> str:
    cause = result.error or ("refused" if result.refused else "no output")
    outcome = f"failed: {cause}" if result.failed else f"TTFT {result.ttft_ms:,.0f} ms"
    return literal(f"{result.id}: {result.prompt_tokens:,} tokens, {outcome}")
