"""TTFT against ITL, a point for each setting."""

from collections.abc import Mapping, Sequence

import plotly.graph_objects as go

from patcher.lab.report.html.style import GREEN, LOG_AXIS, ORANGE, PINK, colours, literal, styled
from patcher.lab.results.frontier import Point, frontier

_POLICIES = {"stock": ("square", ORANGE), "slots": ("diamond", GREEN), "adaptive": ("circle", PINK)}
_HOVER = "%{text}<br>mean TTFT %{y:,.0f} ms, p99 ITL %{x:,.1f} ms<extra></extra>"


def frontier_figure(named: Mapping[str, Point | None], tried: Sequence[Point]) -> go.Figure:
    figure = go.Figure()
    for policy, (symbol, colour) in _POLICIES.items():
        if points := [point for point in tried if point.policy == policy]:
            marker = {"symbol": symbol, "color": colour, "size": 7, "opacity": 0.55}
            figure.add_trace(_markers(points, f"{policy}, tried", marker))
    best = frontier([*tried, *filter(None, named.values())])
    figure.add_scatter(
        x=[point.itl_ms for point in best],
        y=[point.ttft_ms for point in best],
        name="frontier",
        mode="lines",
        line={"shape": "hv", "color": "black", "width": 1},
        hoverinfo="skip",
    )
    for name, colour in colours(named).items():
        if point := named[name]:
            marker = {"symbol": "star", "color": colour, "size": 15}
            figure.add_trace(_markers([point], name, marker))
    figure.update_xaxes(LOG_AXIS, dtick=None, title="p99 ITL, ms (modelled)")
    figure.update_yaxes(LOG_AXIS, dtick=None, title="Mean TTFT, ms (modelled)")
    return styled(figure, 400)


def _markers(points: Sequence[Point], name: str, marker: Mapping[str, object]) -> go.Scatter:
    return go.Scatter(
        x=[point.itl_ms for point in points],
        y=[point.ttft_ms for point in points],
        text=["<br>".join(literal(f"{k.upper()}={v}") for k, v in p.knobs.items()) for p in points],
        name=literal(name),
        mode="markers",
        marker=marker,
        hovertemplate=_HOVER,
    )
