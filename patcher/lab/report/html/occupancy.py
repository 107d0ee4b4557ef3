"""The queue and the KV use over time, from each request's times."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from plotly.subplots import make_subplots

from patcher.lab.report.html.style import colours, literal, styled
from patcher.lab.results import RequestResult

_POINTS = 600


def occupancy_figure(runs: Mapping[str, Sequence[RequestResult]], times: str) -> go.Figure:
    figure = make_subplots(cols=2, horizontal_spacing=0.08)
    for name, colour in colours(runs).items():
        results = runs[name]
        arrived = np.array([r.arrival_s for r in results])
        ended = np.array([r.cut_off_s or r.finish_s or r.arrival_s for r in results])
        first = np.fmin(np.array([r.first_token_s for r in results], dtype=float), ended)
        # A client sees a request's work begin only with its first token.
        begun = np.fmin(np.array([r.scheduled_s for r in results], dtype=float), first)
        tokens = np.array([r.prompt_tokens + r.output_tokens / 2 for r in results])
        panels = ((arrived, first, np.ones(len(results))), (begun, ended, tokens))
        for column, (starts, ends, sizes) in enumerate(panels, start=1):
            seconds, peaks = _peaks(starts, ends, sizes)
            curve = go.Scatter(x=seconds, y=peaks, mode="lines", name=literal(name))
            curve.update(line={"color": colour, "shape": "hv", "width": 1.5})
            curve.update(legendgroup=curve.name, showlegend=column == 1)
            figure.add_trace(curve, row=1, col=column)
    figure.update_xaxes(title=f"Seconds ({times})", rangemode="tozero")
    figure.update_yaxes(title="Requests without a first token", rangemode="tozero", col=1)
    figure.update_yaxes(title="KV tokens of running requests", rangemode="tozero", col=2)
    return styled(figure, 280).update_layout(showlegend=True)


def _peaks(
    starts: NDArray[np.float64], ends: NDArray[np.float64], sizes: NDArray[np.float64]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The total size present from each moment on. Where moments are merged, the highest."""
    moments, which = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    levels = np.bincount(which, np.concatenate([sizes, -sizes])).cumsum()
    kept = np.arange(0, len(moments), -(-len(moments) // _POINTS))
    return moments[kept].astype("f4"), np.maximum.reduceat(levels, kept).astype("f4")
