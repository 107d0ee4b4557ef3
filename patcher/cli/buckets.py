"""Write the warm-up buckets for vLLM on Intel Gaudi, from sequence lengths or from a trace."""

import argparse
import json
import os
import sys
from pathlib import Path

from patcher.cli.draft_arguments import DRAFT_FLAGS
from patcher.cli.knob_arguments import add_knob_arguments, settings_from_arguments
from patcher.cli.machine_arguments import (
    add_machine_arguments,
    engine_options,
    machine_before_reshaping,
    refuse_flags,
)
from patcher.cli.numbers import positive_int, share
from patcher.cli.progress import progress_bar
from patcher.cli.trace_arguments import add_trace_arguments, trace_from_arguments
from patcher.errors import UserError
from patcher.files import check_writable, write_lines
from patcher.lab.gaudi.comparison import Choices, compare_for_lengths, compare_for_trace
from patcher.lab.gaudi.report import format_report, report_data
from patcher.lab.report.text import printable
from patcher.lab.report.trace_text import trace_heading
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.decodes import decode_jobs, fit_machine
from patcher.lab.sim.simulator import Simulator
from patcher.serve.gaudi import variables
from patcher.serve.gaudi.bucket_file import file_lines
from patcher.serve.gaudi.grid import BATCH_SIZES, MOST_GRAPHS, batch_sizes_for
from patcher.serve.gaudi.shapes import DEFAULT_BLOCK_SIZE, Demand, Limits
from patcher.serve.knobs.settings import Settings, read_explicit
from patcher.serve.knobs.table import BUDGET, SEQUENCES
from patcher.serve.launch.options import MODEL_LENGTH


def main(argv: list[str]) -> int:
    args = _parse(argv)
    variables.refuse_contiguous_attention(os.environ)
    if args.output:
        check_writable(args.output, overwrite=args.force)
    refuse_flags(args, ("hybrid",), "has no effect here; name a hybrid --cost-model instead")
    refuse_flags(
        args, DRAFT_FLAGS, "has no effect here, as the buckets are for one token a request"
    )
    # The size flags describe the Gaudi server, and reach the machine through its limits.
    settings, machine = settings_from_arguments(args), machine_before_reshaping(args)
    choices = _choices(args, settings, machine)
    lengths = variables.read_lengths(vars(args), os.environ)
    if args.trace:
        given = choices.given(lengths) if lengths else None
        fitting, held_out = _simulate(args, settings, machine, choices.limits)
        comparison = compare_for_trace(choices, fitting, held_out, given)
    elif lengths:
        comparison = compare_for_lengths(choices, lengths)
    else:
        raise UserError(
            "give a trace, or --seq-min, --seq-max and --seq-step "
            f"({', '.join(variables.LENGTH_VARIABLES)})"
        )

    lines = file_lines(comparison.plans[0].buckets, choices.limits)
    if args.output:
        write_lines(args.output, lines, overwrite=args.force)
    if args.json:
        print(json.dumps(report_data(comparison, choices.limits) | {"file": lines}))
    elif args.output:
        print(format_report(comparison, choices.limits))
    else:
        print(*lines, sep="\n", flush=True)
        print(format_report(comparison, choices.limits), file=sys.stderr)
    return 0


def _choices(args: argparse.Namespace, settings: Settings, machine: Machine) -> Choices:
    sizes = variables.read_batch_sizes(vars(args), os.environ)
    length = read_explicit([MODEL_LENGTH], vars(args), os.environ).value(MODEL_LENGTH)
    if length == "auto":
        raise UserError("MAX_MODEL_LEN is auto, but buckets need a number; pass --max-model-len")
    budget = int(settings.value(BUDGET) or machine.default_budget)
    sequences = max(sizes) if sizes else min(machine.default_sequences, budget)
    limits = Limits(
        int(length or machine.shape.max_model_len),
        int(settings.value(SEQUENCES) or sequences),
        budget,
        args.block_size or DEFAULT_BLOCK_SIZE,
        variables.read_kv_tokens({variables.KV_TOKENS: args.kv_tokens}, os.environ),
    )
    kv_blocks = limits.blocks(fit_machine(machine, limits).shape.kv_tokens)
    return Choices(limits, sizes and batch_sizes_for(limits, sizes), kv_blocks, args.max_graphs)


def _simulate(
    args: argparse.Namespace, settings: Settings, machine: Machine, limits: Limits
) -> tuple[Demand, Demand]:
    trace = trace_from_arguments(args)
    jobs = decode_jobs(trace, args.hold_out, machine, settings, limits, **engine_options(args))
    with (
        Simulator(args.vllm, workers=1) as simulator,
        progress_bar(len(trace.requests), "requests") as advance,
    ):
        runs = simulator.run_all(jobs, advance)
    held_out = len(trace.requests) - len(jobs[0].trace.requests)
    notes = [
        f"Decode batches are modelled: vLLM {simulator.version}'s own scheduler, on the cost "
        f"model {machine.name}. Held out: the last {held_out:,} of the requests."
    ]
    if errors := [result.error for run in runs for result in run.results if result.error]:
        notes.append(f"Left out: {len(errors):,} that failed, the first with: {errors[0]}")
    print(trace_heading(trace), *map(printable, notes), sep="\n", file=sys.stderr)
    return dict(runs[0].decode_batches), dict(runs[1].decode_batches) if held_out else {}


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="vllm-prefill buckets", description=__doc__)
    group = parser.add_argument_group(
        "buckets", f"A block holds {DEFAULT_BLOCK_SIZE} tokens, unless --block-size is given."
    )
    for name in (*variables.LENGTH_VARIABLES, BATCH_SIZES):
        meaning = variables.MEANINGS[name].removeprefix("Gaudi: ")
        group.add_argument(
            variables.FLAGS[name], dest=name, metavar="N", help=f"{meaning} (default: ${name})"
        )
    group.add_argument(
        "--max-graphs",
        type=positive_int,
        metavar="N",
        help=f"decode graphs allowed, up to {MOST_GRAPHS} "
        "(default with a trace: as many as the plugin's default makes)",
    )
    group.add_argument(
        "--hold-out",
        type=share,
        default=0.25,
        metavar="SHARE",
        help="the end of the trace that only tests the buckets (default: 25%%)",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the file here")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    parser.add_argument("--json", action="store_true", help="print the file and report as JSON")
    add_trace_arguments(parser, optional=True)
    add_knob_arguments(parser)
    add_machine_arguments(parser)
    args = parser.parse_args(argv)
    if (args.max_graphs or 0) > MOST_GRAPHS:
        parser.error(f"--max-graphs is at most {MOST_GRAPHS}")
    if args.hold_out == 1:
        parser.error("--hold-out must leave some requests to choose the buckets on")
    return args
