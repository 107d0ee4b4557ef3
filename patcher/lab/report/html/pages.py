"""What each command's page holds."""

from collections.abc import Iterator, Mapping, Sequence

from patcher.lab.report.comparison import comparison_rows, headline, legend
from patcher.lab.report.difference_text import difference_rows, difference_verdict
from patcher.lab.report.html.frontier import frontier_figure
from patcher.lab.report.html.latencies import latencies_figure
from patcher.lab.report.html.occupancy import occupancy_figure
from patcher.lab.report.html.page import Section, render_page
from patcher.lab.report.html.style import thinning_note
from patcher.lab.report.html.timeline import timeline_figure
from patcher.lab.report.html.traffic import arrivals_figure, lengths_figure
from patcher.lab.report.reproduction_text import reproduction_rows, reproduction_warnings
from patcher.lab.report.simulation_text import format_knobs
from patcher.lab.report.tenant_text import tenant_rows
from patcher.lab.report.trace_text import description_facts, spread_rows, trace_heading
from patcher.lab.report.tuning_text import contender_rows, verdict_lines
from patcher.lab.results import Summary, Targets
from patcher.lab.results.differences import Difference
from patcher.lab.results.frontier import Point, point_of
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.tuning import Tuning
from patcher.lab.workload.describe import Description
from patcher.lab.workload.trace import Trace


def trace_page(trace: Trace, description: Description) -> str:
    facts = [f"{label}: {fact}" for label, fact in description_facts(description).items()]
    lines = [*trace_heading(trace).splitlines(), *facts]
    sections = [*_traffic(trace), Section("Figures", table=spread_rows(description))]
    badge = "synthetic traffic" if trace.synthetic else "recorded traffic"
    return render_page(f"Trace {trace.name}", badge, lines, sections, description["findings"])


def tuning_page(
    trace: Trace,
    tuning: Tuning,
    targets: Targets,
    notice: str,
    reproduction: tuple[Summary, Summary] | None = None,
) -> str:
    """`reproduction` is a recording's measured summary, and the modelled one."""
    verdict = list(verdict_lines(tuning))
    leading = [Section("Settings", table=contender_rows(tuning))]
    if reproduction:
        verdict += reproduction_warnings(*reproduction)
        leading.insert(0, Section("The recording", table=reproduction_rows(*reproduction)))
    return runs_page(
        "Tuning for",
        trace,
        tuning.contenders,
        targets,
        [notice],
        leading=leading,
        tried=tuning.tried,
        verdict=verdict,
    )


def runs_page(
    title: str,
    trace: Trace,
    runs: Mapping[str, ReportedRun],
    targets: Targets | None,
    lines: Sequence[str],
    *,
    leading: Sequence[Section] = (),
    tried: Sequence[Point] = (),
    verdict: Sequence[str] = (),
) -> str:
    """The page of `simulate`, `replay` and `tune`. `tried` adds settings to the frontier."""
    summaries = {name: run.summary for name, run in runs.items()}
    [times] = {summary["times"] for summary in summaries.values()}
    sections = [*leading, *_request_sections(runs, times, targets)]
    points = {name: point_of(run.policy, run.knobs, run.summary) for name, run in runs.items()}
    if len(tried) + sum(point is not None for point in points.values()) > 1:
        note = "The line joins the best trade-offs between TTFT and ITL. Lower left is better."
        sections.append(Section("Frontier", note, frontier_figure(points, tried)))
    sections += [*_tables(summaries), *_traffic(trace)]
    lines = [*trace_heading(trace).splitlines(), *lines, *legend(summaries)]
    if times == "modelled" and not leading:
        lines += [f"{name}: {format_knobs(run.knobs)}" for name, run in runs.items()]
    verdict = verdict or [headline(summaries)]
    return render_page(f"{title} {trace.name}", f"{times} times", lines, sections, verdict)


def compare_page(
    runs: Mapping[str, ReportedRun],
    differences: Sequence[Difference],
    targets: Targets | None,
    lines: Sequence[str],
) -> str:
    summaries = {name: run.summary for name, run in runs.items()}
    times = " and ".join(dict.fromkeys(summary["times"] for summary in summaries.values()))
    short_tokens = next(iter(summaries.values()))["short_tokens"]
    sections = [
        Section("Differences", table=difference_rows(differences, short_tokens)),
        *_request_sections(runs, times, targets),
        *_tables(summaries),
    ]
    lines = [*lines, *legend(summaries)]
    verdict = list(difference_verdict(differences, *runs.values()))
    return render_page("Comparison of A and B", f"{times} times", lines, sections, verdict)


def _tables(summaries: Mapping[str, Summary]) -> Iterator[Section]:
    yield Section("Figures", table=comparison_rows(summaries))
    if any(summary["tenants"] for summary in summaries.values()):
        yield Section("Tenants", table=tenant_rows(summaries))


def _request_sections(
    runs: Mapping[str, ReportedRun], times: str, targets: Targets | None
) -> Iterator[Section]:
    if not (results := {name: run.results for name, run in runs.items() if run.results}):
        return
    limits = " Dotted lines are limits." if targets else ""
    note = f"Failed requests are left out; further left is better.{limits}"
    yield Section("Latencies", note, latencies_figure(results, times, targets))
    note = "KV use counts a shared prefix once for each request, and leaves idle cached blocks out."
    yield Section("Queue and KV use", note, occupancy_figure(results, times))
    note = "A row for each request. Drag to zoom; double-click to zoom out."
    note += thinning_note(max(map(len, results.values())))
    yield Section("Timeline", note, timeline_figure(results, times))


def _traffic(trace: Trace) -> Iterator[Section]:
    yield Section("Arrivals", thinning_note(len(trace.requests)).strip(), arrivals_figure(trace))
    yield Section("Lengths", figure=lengths_figure(trace))
