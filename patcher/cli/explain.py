"""Show step by step who got how many tokens, and which limit stopped each of the others."""

import argparse
import json
from dataclasses import asdict, replace

from patcher.cli.knob_arguments import add_knob_arguments, settings_from_arguments
from patcher.cli.machine_arguments import (
    add_machine_arguments,
    engine_options,
    machine_from_arguments,
)
from patcher.cli.numbers import non_negative_float, positive_int
from patcher.cli.trace_arguments import (
    add_pacing_arguments,
    add_trace_arguments,
    trace_from_arguments,
)
from patcher.errors import UserError
from patcher.knobs.resolve import resolve
from patcher.launch.default_profile import COMPOSE_PROFILE
from patcher.report.simulation_text import format_knobs, format_steps, modelled_notice
from patcher.report.trace_text import trace_heading
from patcher.sim.job import Window, job_for
from patcher.sim.simulator import Simulator
from patcher.workload import Trace


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    settings = settings_from_arguments(args)
    if not settings.by_knob and not settings.profile:
        settings = resolve({}, {}, COMPOSE_PROFILE)  # stock has no reasons to show
    machine, trace = machine_from_arguments(args), trace_from_arguments(args)
    if args.request:
        _check_name(trace, args.request)
    window = Window(args.at, args.steps, args.request)
    job = replace(job_for(trace, machine, settings, **engine_options(args)), window=window)
    with Simulator(args.vllm) as simulator:
        run = simulator.submit(job).result()
    steps = [asdict(record) for record in run.step_records]
    if args.json:
        report = {
            "format": 1,
            "times": "modelled",
            "vllm_version": simulator.version,
            "policy": settings.policy,
            "knobs": settings.values(),
            "budget": run.budget,
            "steps": steps,
        }
        print(json.dumps(report, indent=2))
    else:
        print(trace_heading(trace), modelled_notice(simulator.version, machine.name), sep="\n")
        print(format_knobs(settings.values()), "", format_steps(steps, run.budget), sep="\n")
    return 0


def _check_name(trace: Trace, name: str) -> None:
    if all(request.id != name for request in trace.requests):
        raise UserError(
            f"{trace.name} has no request {name!r}; its first is {trace.requests[0].id!r}"
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-prefill explain", description=__doc__)
    add_trace_arguments(parser)
    add_pacing_arguments(parser)
    add_knob_arguments(parser)
    add_machine_arguments(parser)
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--at", type=non_negative_float, default=0.0, metavar="SECONDS", help="start at this time"
    )
    start.add_argument("--request", metavar="ID", help="start when this request arrives")
    parser.add_argument(
        "--steps",
        type=positive_int,
        default=Window.count,
        metavar="N",
        help="how many to show; steps of decodes alone are skipped (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser
