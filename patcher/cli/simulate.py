"""Compare settings with stock vLLM on its real scheduler. Times are modelled."""

import argparse
import json
from dataclasses import asdict, replace

from patcher.cli.fleet_arguments import add_fleet_arguments, fleet_fields
from patcher.cli.html_arguments import add_html_arguments, check_html, write_html
from patcher.cli.knob_arguments import add_knob_arguments, settings_from_arguments
from patcher.cli.machine_arguments import (
    add_machine_arguments,
    engine_options,
    machine_from_arguments,
)
from patcher.cli.progress import progress_bar
from patcher.cli.target_arguments import add_target_arguments, targets_from_arguments
from patcher.cli.trace_arguments import (
    add_pacing_arguments,
    add_trace_arguments,
    trace_from_arguments,
)
from patcher.lab.report.comparison import format_comparison, headline
from patcher.lab.report.simulation_text import format_knobs, modelled_notice
from patcher.lab.report.tenant_text import format_tenants
from patcher.lab.report.text import printable
from patcher.lab.report.trace_text import trace_heading
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.saved import per_request
from patcher.lab.results.summarise import summarise
from patcher.lab.sim.calibration.reach import extrapolation_notes
from patcher.lab.sim.comparison import settings_to_compare
from patcher.lab.sim.job import job_for
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload.tenants import count_tenants
from patcher.serve.knobs.table import TENANT_HEADER


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    check_html(args)
    compared = settings_to_compare(settings_from_arguments(args), args.compare)
    machine, targets = machine_from_arguments(args), targets_from_arguments(args)
    trace = trace_from_arguments(args, compared.values())
    jobs = [job_for(trace, machine, each, **engine_options(args)) for each in compared.values()]
    jobs = [replace(job, **fleet_fields(args)) for job in jobs]
    with (
        Simulator(args.vllm) as simulator,
        progress_bar(len(trace.requests), "requests", passes=len(jobs)) as advance,
    ):
        runs = dict(zip(compared, simulator.run_all(jobs, advance), strict=True))
    summaries = {
        name: summarise(run.results, "modelled", targets, args.short_tokens)
        for name, run in runs.items()
    }
    notice = modelled_notice(simulator.version, machine.name)
    if args.replicas > 1:
        notice += f" {args.replicas} replicas, routed by {args.routing}."
    if args.data_parallel_size > 1:
        notice += f" {args.data_parallel_size} data-parallel ranks step together."
    remarks = [
        printable(f"{name}: {count:,} failed: {error}")
        for name, summary in summaries.items()
        for error, count in summary["errors"].items()
    ]
    remarks += (
        printable(f"{name}: {warning}")
        for name, run in runs.items()
        for warning in dict.fromkeys(run.warnings)
    )
    remarks += map(printable, extrapolation_notes(args.cost_model, trace))
    if count_tenants(trace.requests) and not any(s.get(TENANT_HEADER) for s in compared.values()):
        remarks.append(
            "The trace has tenants, but no column shares the machine among them. "
            "To see that, add --compare 'adaptive TENANT_HEADER=x-tenant-id'."
        )
    # Some profiles are named after the workload that they were made for.
    titles = {name: f"profile {name}" if name == trace.name else name for name in compared}
    if args.json:
        report = {
            "format": 1,
            "times": "modelled",
            "vllm_version": simulator.version,
            "trace": {"name": trace.name, "synthetic": trace.synthetic},
            "machine": asdict(machine),
            "runs": [
                {
                    "name": name,
                    "policy": each.policy,
                    "knobs": each.values(),
                    **summaries[name],
                    "per_request": per_request(runs[name].results),
                    "routed": runs[name].routed,
                    "warnings": runs[name].warnings,
                }
                for name, each in compared.items()
            ],
            "replicas": args.replicas,
            "data_parallel_size": args.data_parallel_size,
            "routing": args.routing,
        }
        print(json.dumps(report, indent=2))
    else:
        print(trace_heading(trace), notice, "", sep="\n")
        for name, each in compared.items():
            print(printable(f"Column {titles[name]!r}: {format_knobs(each.values())}"))
        columns = {titles[name]: summary for name, summary in summaries.items()}
        tables = "\n\n".join([format_comparison(columns), *format_tenants(columns)])
        print("", tables, *remarks, "", printable(headline(columns)), sep="\n")
    if args.html:
        from patcher.lab.report.html.pages import runs_page

        shown = {
            titles[name]: ReportedRun(
                summaries[name], runs[name].results, each.policy, each.values()
            )
            for name, each in compared.items()
        }
        write_html(args, runs_page("Simulation of", trace, shown, targets, [notice, *remarks]))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-prefill simulate", description=__doc__)
    add_trace_arguments(parser)
    add_pacing_arguments(parser)
    add_knob_arguments(parser)
    add_machine_arguments(parser)
    add_fleet_arguments(parser)
    add_target_arguments(parser)
    parser.add_argument(
        "--compare",
        action="append",
        default=[],
        metavar="SETTING",
        help="add a column: a profile, variables, or both, as in 'mixed MAX_NUM_SEQS=32'",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_html_arguments(parser)
    return parser
