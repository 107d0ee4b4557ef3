"""The page of `plan`."""

import plotly.graph_objects as go

from patcher.lab.report.html.page import Section, render_page
from patcher.lab.report.html.style import colours, literal, styled
from patcher.lab.report.html.traffic import arrivals_figure, lengths_figure
from patcher.lab.report.plan_text import option_rows, plan_lines
from patcher.lab.report.trace_text import trace_heading
from patcher.lab.results.plan import Plan
from patcher.lab.workload.trace import Trace


def plan_page(trace: Trace, plan: Plan, notice: str) -> str:
    lines = [*trace_heading(trace).splitlines(), notice, *plan_lines(plan)]
    fleets = Section("Fleets", "The best first.", _fleets_figure(plan), option_rows(plan))
    sections = [
        *([fleets] if plan.options else []),
        Section("Arrivals", figure=arrivals_figure(trace)),
        Section("Lengths", figure=lengths_figure(trace)),
    ]
    return render_page(f"Fleet for {trace.name}", "modelled times", lines, sections)


def _fleets_figure(plan: Plan) -> go.Figure:
    figure = go.Figure()
    for policy, colour in colours(dict.fromkeys(o.policy for o in plan.options)).items():
        options = [option for option in plan.options if option.policy == policy]
        figure.add_bar(
            x=[literal(option.gpu) for option in options],
            y=[option.cost_per_hour or option.gpus for option in options],
            text=[f"{option.gpus} GPUs" for option in options],
            name=policy,
            marker_color=colour,
        )
    is_priced = any(option.cost_per_hour for option in plan.options)
    return styled(figure.update_yaxes(title="Cost an hour" if is_priced else "GPUs"))
