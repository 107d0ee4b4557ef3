"""The distributions of TTFT, ITL and TPOT, a curve for each run."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from plotly.subplots import make_subplots

from patcher.lab.report.html.style import LOG_AXIS, colours, literal, styled
from patcher.lab.results import RequestResult, Targets

_SHARES = np.linspace(0, 1, 1001)
_SHORTEST_MS = 0.01  # A logarithmic axis has no zero.
_WIDE_RANGE = 2000  # Beyond it, there is room to label only the powers of ten.


def latencies_figure(
    runs: Mapping[str, Sequence[RequestResult]], times: str, targets: Targets | None
) -> go.Figure:
    # A recording or a saved result has no gaps.
    has_gaps = any(result.gaps_s for results in runs.values() for result in results)
    metrics = ("TTFT", "ITL", "TPOT") if has_gaps else ("TTFT", "TPOT")
    figure = make_subplots(cols=len(metrics), shared_yaxes=True, horizontal_spacing=0.03)
    for name, colour in colours(runs).items():
        by_metric = _samples_ms(runs[name])
        for column, samples in enumerate((by_metric[each] for each in metrics), start=1):
            if not samples.size:
                continue
            curve = go.Scatter(
                x=np.quantile(np.maximum(samples, _SHORTEST_MS), _SHARES).astype("f4"),
                y=_SHARES.astype("f4"),
                name=literal(name),
                legendgroup=literal(name),
                showlegend=column == 1,
                mode="lines",
                line_color=colour,
                hovertemplate="%{y:.1%} within %{x:,.1f} ms",
            )
            figure.add_trace(curve, row=1, col=column)
    for column, metric in enumerate(metrics, start=1):
        figure.update_xaxes(LOG_AXIS, title=f"{metric}, ms ({times})", col=column)
        ends = [curve.x[end] for curve in figure.select_traces(col=column) for end in (0, -1)]
        if ends and (min(ends) < 1 or max(ends) > _WIDE_RANGE * min(ends)):
            figure.update_xaxes(dtick=1, tickformat=",~g", col=column)
    if targets:
        # A limit that grows with the prompt is no single line.
        ttft_ms = None if targets.alone_multiple else targets.ttft_ms
        for column, limit in ((1, ttft_ms), (len(metrics), targets.tpot_ms)):
            if limit:
                figure.add_vline(limit, col=column, line={"dash": "dot", "width": 1.5})
    figure.update_yaxes(tickformat=".0%").update_yaxes(title="Share within", col=1)
    return styled(figure, 280).update_layout(showlegend=True)


def _samples_ms(results: Sequence[RequestResult]) -> dict[str, NDArray[np.float64]]:
    completed = [result for result in results if not result.failed]
    return {
        "TTFT": np.array([r.ttft_ms for r in completed], dtype=float),
        "ITL": np.concatenate([np.empty(0), *(np.asarray(r.gaps_s) for r in completed)]) * 1000,
        "TPOT": np.array([r.tpot_ms for r in completed if r.tpot_ms is not None], dtype=float),
    }
