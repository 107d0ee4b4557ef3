"""A trace's arrivals and lengths."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from patcher.lab.report.html.style import (
    BLUE,
    GREEN,
    GREY,
    LOG_AXIS,
    ORANGE,
    literal,
    styled,
    thinned,
)
from patcher.lab.workload.reuse import find_reuse
from patcher.lab.workload.trace import Trace

_MOST_BINS = 200


def arrivals_figure(trace: Trace) -> go.Figure:
    figure = make_subplots(rows=2, shared_xaxes=True, row_heights=[1, 2], vertical_spacing=0.06)
    times = np.array([request.arrival_s for request in trace.requests])
    bin_s = max(1, int(np.ceil(times[-1] / _MOST_BINS)))
    rates = np.bincount((times // bin_s).astype(int)) / bin_s
    bars = go.Bar(x0=bin_s / 2, dx=bin_s, y=rates, marker_color=GREY, name="requests/s")
    figure.add_trace(bars, row=1, col=1)
    shown = thinned(trace.requests)
    prompts = go.Scatter(
        x=thinned(times.tolist()),
        y=[request.prompt_tokens for request in shown],
        text=[literal(request.id) for request in shown],
        mode="markers",
        marker={"color": BLUE, "size": 5 if len(shown) < 2000 else 3, "opacity": 0.6},
        hovertemplate="%{text}<br>%{y:,} tokens at %{x:,.3f} s<extra></extra>",
    )
    figure.add_trace(prompts, row=2, col=1)
    figure.update_yaxes(title="Requests/s", row=1)
    figure.update_yaxes(LOG_AXIS, title="Prompt tokens", row=2)
    figure.update_xaxes(title="Arrival, s", row=2)
    return styled(figure, 400).update_layout(showlegend=False, bargap=0.1)


def lengths_figure(trace: Trace) -> go.Figure:
    prompts = np.array([request.prompt_tokens for request in trace.requests])
    series = [("prompt", prompts, BLUE)]
    if trace.block_tokens and any(reusable := find_reuse(trace).reusable_tokens):
        series.append(("prompt after its reusable prefix", prompts - reusable, ORANGE))
    series.append(("output", np.array([r.output_tokens for r in trace.requests]), GREEN))
    shares = np.linspace(0, 1, 501)
    figure = go.Figure()
    for name, lengths, colour in series:
        tokens = np.quantile(np.maximum(lengths, 1), shares, method="inverted_cdf")
        figure.add_scatter(x=tokens, y=shares, name=name, mode="lines", line_color=colour)
    figure.update_xaxes(LOG_AXIS, title="Tokens")
    figure.update_yaxes(title="Requests up to that length", tickformat=".0%")
    return styled(figure)
