"""Make a cost model: probe a live server, fit recorded runs, or estimate from a data sheet."""

import argparse
import asyncio
import json
import sys
from dataclasses import replace
from pathlib import Path

from patcher.cli.machine_arguments import (
    add_machine_arguments,
    engine_options,
    machine_from_arguments,
    refuse_a_machine,
    refuse_flags,
    shape_from_arguments,
)
from patcher.cli.numbers import non_negative_int, positive_float, positive_int
from patcher.cli.progress import progress_bar
from patcher.cli.server_arguments import add_server_arguments, server_from_arguments
from patcher.errors import UserError
from patcher.files import check_writable
from patcher.lab.report.text import printable
from patcher.lab.sim.calibration.fit_recordings import Replayer, fit_recordings
from patcher.lab.sim.calibration.live import ProbeOptions, calibrate_live
from patcher.lab.sim.calibration.recorded_server import RecordedServer
from patcher.lab.sim.calibration.recordings import read_recordings
from patcher.lab.sim.cost_file import CostFile, save_cost_file
from patcher.lab.sim.machines import reshaped
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import load_trace
from patcher.lab.workload.recording import is_recording
from patcher.lab.workload.recording_files import load_recording

_SECONDS = 120
_POOR_FIT = 0.15


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if args.output:
        check_writable(args.output, overwrite=args.force)
    if not args.url:
        refuse_flags(args, ("seconds", "allow_busy", "model", "api_key_env"), "needs --url")
    if not args.recorded:
        refuse_flags(args, ("trace", "seed", "rounds", "max_num_seqs"), "needs --recorded")
    file = _probe(args) if args.url else _fit(args) if args.recorded else _estimate(args)
    machine = replace(
        file.machine,
        name=args.name or file.machine.name,
        default_budget=args.default_budget or file.machine.default_budget,
        default_sequences=args.default_seqs or file.machine.default_sequences,
    )
    file = replace(file, machine=machine).rounded()
    if poor := [name for name, error in file.fit_error.items() if error > _POOR_FIT]:
        _note(
            f"the fit is off by over {_POOR_FIT:.0%} for {', '.join(poor)}; "
            "measure again with more requests, on a machine that does nothing else"
        )
    if not machine.kv_bytes_per_token:
        _note(
            "the recording does not know kv_bytes_per_token; this cost model cannot be used "
            "until you replace its 0 with the KV cache's bytes over its tokens"
        )
    try:
        if args.output:
            save_cost_file(file, args.output, overwrite=args.force)
            _note(f"saved; pass it on as --cost-model {args.output}")
    finally:  # The measurements outlive a failed write.
        print(json.dumps(file.as_document(), indent=2) if args.json else file.as_yaml())
    return 0


def _probe(args: argparse.Namespace) -> CostFile:
    refuse_a_machine(args, "does not go with --url, which measures the machine")
    refuse_flags(args, ("recorded",), "does not go with --url")
    options = ProbeOptions(
        model=args.model,
        token_range=args.token_range,
        seconds=args.seconds or _SECONDS,
        budget=args.max_num_batched_tokens,
        shape=shape_from_arguments(args),
        allow_busy=bool(args.allow_busy),
    )
    server = server_from_arguments(args)
    with progress_bar(0, "probes") as advance:
        file, notes = asyncio.run(calibrate_live(server, options, lambda: advance(1)))
    if not (args.default_budget and args.default_seqs):
        notes.append(
            "a server does not report vLLM's default budget and sequence count, so vllm_defaults "
            "is a guess; correct it in the file, or give --default-budget and --default-seqs"
        )
    for note in notes:
        _note(note)
    return file


def _fit_recording(args: argparse.Namespace) -> CostFile:
    reason = "does not go with a server's own recording, which says all that is needed"
    refuse_a_machine(args, reason)
    refuse_flags(
        args, ("trace", "seed", "rounds", "max_num_seqs", "max_num_batched_tokens"), reason
    )
    recording = load_recording(args.recorded)
    file = RecordedServer(recording, recording.latest).cost_file()
    return replace(file, machine=reshaped(file.machine, **shape_from_arguments(args)))


def _fit(args: argparse.Namespace) -> CostFile:
    if is_recording(args.recorded):
        return _fit_recording(args)
    if not (args.cost_model or args.model_config):
        raise UserError(
            "recorded runs do not state the KV size or the device; "
            "start the fit from --model-config with --gpu, or from --cost-model"
        )
    start = machine_from_arguments(args)
    trace = load_trace(args.trace) if args.trace else None
    runs = read_recordings(args.recorded, args.max_num_batched_tokens, args.max_num_seqs, trace)
    runs = [run for run in runs if args.seed in (None, run.seed)]
    if not runs:
        raise UserError(f"{args.recorded} has no run of seed {args.seed}")
    with Simulator(args.vllm) as simulator, progress_bar(100, "%") as advance:
        replayer = Replayer(simulator, runs, **engine_options(args))
        cost, errors = fit_recordings(
            replayer, start, args.rounds, lambda share: advance(round(100 * share))
        )
    source = {
        "method": "recorded runs",
        "file": args.recorded.name,
        "runs": f"{len(runs)}" + ("" if args.seed is None else f", of seed {args.seed}"),
        "started_from": start.name,
        "scheduler": f"vLLM {simulator.version}",
    }
    return CostFile(
        replace(start, name=f"{args.recorded.stem} (fitted)", cost=cost), source, errors
    )


def _estimate(args: argparse.Namespace) -> CostFile:
    if not args.model_config:
        raise UserError("give --url, --recorded, or --model-config with --gpu")
    refuse_flags(args, ("max_num_batched_tokens",), "needs --url or --recorded")
    machine = machine_from_arguments(args)
    return CostFile(machine, {"method": "data sheet", "estimated_for": machine.name})


def _note(text: str) -> None:
    print(printable(f"vllm-prefill calibrate: {text}"), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-prefill calibrate", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the YAML here too")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--name", help="what reports call this cost model")
    for flag, meaning in (
        (
            "--max-num-batched-tokens",
            "the measured server's budget (with --url, default: inferred)",
        ),
        ("--default-budget", "the token budget that vLLM picks on this device"),
        ("--default-seqs", "the sequence count that vLLM picks on this device"),
    ):
        parser.add_argument(flag, type=positive_int, metavar="N", help=meaning)
    add_server_arguments(parser, required=False)
    group = parser.add_argument_group("with --url")
    group.add_argument(
        "--seconds", type=positive_float, help=f"stop probing after this (default: {_SECONDS})"
    )
    group.add_argument(
        "--allow-busy", action="store_true", default=None, help="probe a server that has traffic"
    )
    group = parser.add_argument_group("recorded runs")
    group.add_argument(
        "--recorded",
        type=Path,
        metavar="PATH",
        help="a RECORD_TRACE folder, a result of `vllm bench serve --save-detailed`, "
        "or JSONL with a line for each run or each request",
    )
    group.add_argument("--trace", help="the input of a per-request file, for its shared prefixes")
    for flag, kind, meaning in (
        ("--max-num-seqs", positive_int, "the sequence limit of a per-request file's run"),
        ("--seed", non_negative_int, "fit only the runs of this seed"),
        ("--rounds", positive_int, "of about ten replays each (default: 3, or 8 for few requests)"),
    ):
        group.add_argument(flag, type=kind, metavar="N", help=meaning)
    add_machine_arguments(parser)
    return parser
