"""The page of `compare` for a trial: the intervals, and the blocks on a timeline."""

from collections.abc import Sequence
from statistics import fmean

import plotly.graph_objects as go

from patcher.lab.report.html.page import Section, render_page
from patcher.lab.report.html.style import BLUE, GREEN, GREY, RED, literal, styled
from patcher.lab.report.trial_text import judged, label, trial_rows
from patcher.lab.report.trial_verdict import trial_verdict
from patcher.lab.results.trial import Conclusion
from patcher.lab.results.trial_evidence import Evidence

_COLOURS = {"better": GREEN, "worse": RED, None: GREY}


def trial_page(
    evidence: Evidence, conclusion: Conclusion, facts: Sequence[str], notes: Sequence[str]
) -> str:
    sections = []
    if conclusion.estimates:
        note = "Green is better than stock, and red is worse. Grey may be chance: "
        note += "its bar crosses 1, or there are too few requests to draw a bar."
        sections += [
            Section("Ratios to stock", note, _intervals(conclusion)),
            Section("Figures", table=trial_rows(evidence, conclusion)),
        ]
    if evidence.blocks:
        note = "The server ran one policy in each block of time. Pale blocks are not counted."
        sections.append(Section("Blocks", note, _blocks(evidence)))
    sections.append(Section("How to read this", " ".join(notes)))
    title = f"Trial of {evidence.policy} on {evidence.header.model}"
    return render_page(
        title, "measured times", facts, sections, trial_verdict(evidence, conclusion)
    )


def _intervals(conclusion: Conclusion) -> go.Figure:
    figure = go.Figure()
    for each in conclusion.estimates:
        interval, verdict = judged(each, conclusion)
        low, high = interval or (each.ratio, each.ratio)
        figure.add_scatter(
            x=[each.ratio],
            y=[literal(label(each.figure))],
            error_x={"array": [high - each.ratio], "arrayminus": [each.ratio - low]},
            marker={"color": _COLOURS[verdict], "size": 9},
            mode="markers",
            hovertemplate=f"%{{y}}: %{{x:.2f}}, {verdict or 'not clear'}<extra></extra>",
        )
    figure.add_vline(1, line={"dash": "dot", "width": 1.5})
    figure.update_xaxes(type="log", tickformat="~g", minorloglabels="complete", title="x stock")
    figure.update_yaxes(autorange="reversed", type="category", automargin=True)
    return styled(figure, 90 + 26 * len(conclusion.estimates)).update_layout(showlegend=False)


def _blocks(evidence: Evidence) -> go.Figure:
    figure, first_s = go.Figure(), evidence.blocks[0].start_s
    for name, colour, is_stock in (("stock", GREY, True), (evidence.policy, BLUE, False)):
        blocks = [block for block in evidence.blocks if block.is_stock == is_stock]
        ttfts = [[ms for r in b.requests if (ms := r.ttft_ms) is not None] for b in blocks]
        figure.add_bar(
            name=literal(name),
            x=[(block.start_s - first_s) / 60 for block in blocks],
            y=[fmean(each) if each else None for each in ttfts],
            width=[block.seconds / 60 for block in blocks],
            offset=0,
            marker={"color": colour, "opacity": [1 if b.is_counted else 0.3 for b in blocks]},
            customdata=[len(block.requests) for block in blocks],
            hovertemplate="%{y:,.0f} ms, %{customdata} requests",
        )
    figure.update_xaxes(title="Minutes since the first block")
    figure.update_yaxes(title="Mean TTFT, ms")
    return styled(figure).update_layout(barmode="overlay", showlegend=True)
