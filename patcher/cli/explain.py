"""List a recording's slowest requests, or show step by step who got tokens and who did not."""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path

from patcher.cli.knob_arguments import add_knob_arguments, settings_from_arguments
from patcher.cli.machine_arguments import (
    add_machine_arguments,
    engine_options,
    machine_from_arguments,
    refuse_a_machine,
    shape_from_arguments,
)
from patcher.cli.numbers import non_negative_float, positive_int
from patcher.cli.trace_arguments import (
    add_pacing_arguments,
    add_trace_arguments,
    names_a_recording,
    trace_from_arguments,
)
from patcher.errors import UserError
from patcher.lab.report.simulation_text import format_knobs, format_steps, modelled_notice
from patcher.lab.report.slowest_text import as_measured, disagreement, format_slowest
from patcher.lab.report.text import printable
from patcher.lab.report.trace_text import trace_heading
from patcher.lab.sim.calibration.recorded_requests import find_request, measured, slowest
from patcher.lab.sim.calibration.recorded_server import RecordedServer
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.job import Window, job_for
from patcher.lab.sim.machines import reshaped
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Trace
from patcher.lab.workload.recording_files import load_recording
from patcher.serve.knobs.resolve import resolve
from patcher.serve.launch.default_profile import COMPOSE_PROFILE

_SLOWEST = 10


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    is_recorded = names_a_recording(args.trace)
    recording = load_recording(Path(args.trace)) if is_recorded else None
    if recording and argv == [args.trace]:
        print("The requests that waited longest for their first token, as measured:", "", sep="\n")
        print(
            format_slowest(slowest(recording, _SLOWEST)), *map(printable, recording.notes), sep="\n"
        )
        print("\nFor one request's steps, add --request with its number, or its id from the log.")
        return 0
    settings, trace = settings_from_arguments(args), trace_from_arguments(args)
    notes: list[str] = []
    if args.request and recording:
        args.request, notes = find_request(recording, args.request)
    if args.request:
        _check_name(trace, args.request)
    given = settings if settings.by_knob or settings.profile else None
    if recording:
        header, row = recording.requests[int(args.request or trace.requests[-1].id)]
        server = RecordedServer(recording, header)
        settings = given or server.settings_at(row.arrival if args.request else None)
        machine, args.vllm = _recorded_machine(args, server), args.vllm or server.vllm_version
        options = engine_options(args, server.engine_options)
        # Other ranks and replicas had steps of their own.
        own = [
            r for r in trace.requests if recording.requests[int(r.id)][0].engine == header.engine
        ]
        trace = replace(trace, requests=own)
    else:
        settings = given or resolve({}, {}, COMPOSE_PROFILE)  # stock has no reasons to show
        machine, options = machine_from_arguments(args), engine_options(args)
    window = Window(args.at, args.steps, args.request)
    job = replace(job_for(trace, machine, settings, **options), window=window)
    with Simulator(args.vllm) as simulator:
        run = simulator.submit(job).result()
    if args.request and recording:
        request = measured(recording, int(args.request))
        ttft_ms = next((r.ttft_ms for r in run.results if r.id == args.request), None)
        notes += [*as_measured(request), *disagreement(request, ttft_ms and ttft_ms / 1e3)]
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
            "notes": notes,
            "slowest_as_measured": slowest(recording, _SLOWEST) if recording else [],
        }
        print(json.dumps(report, indent=2))
    else:
        print(trace_heading(trace), modelled_notice(simulator.version, machine.name), sep="\n")
        print(format_knobs(settings.values()), *notes, "", sep="\n")
        print(format_steps(steps, run.budget))
    return 0


def _recorded_machine(args: argparse.Namespace, server: RecordedServer) -> Machine:
    if args.cost_model or args.model_config:
        return machine_from_arguments(args)
    refuse_a_machine(args, "needs --model-config")
    return reshaped(server.cost_file().machine, **shape_from_arguments(args))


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
    parser.set_defaults(async_scheduling=None, scheduling_policy=None)  # A recording knows them.
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--at", type=non_negative_float, default=0.0, metavar="SECONDS", help="start at this time"
    )
    start.add_argument(
        "--request",
        metavar="ID",
        help="start when it arrives; in a recording, its number, or an id as in the log",
    )
    parser.add_argument(
        "--steps",
        type=positive_int,
        default=Window.count,
        metavar="N",
        help="how many to show; steps of decodes alone are skipped (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser
