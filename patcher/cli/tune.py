"""Find the policy and knobs that best meet latency targets on a trace. Times are modelled."""

import argparse
import json
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from patcher.cli.html_arguments import add_html_arguments, check_html, write_html
from patcher.cli.knob_arguments import add_knob_arguments
from patcher.cli.machine_arguments import (
    add_machine_arguments,
    engine_options,
    machine_from_arguments,
)
from patcher.cli.numbers import positive_int, share
from patcher.cli.progress import progress_bar
from patcher.cli.target_arguments import add_target_arguments, targets_from_arguments
from patcher.cli.trace_arguments import add_trace_arguments, trace_from_arguments
from patcher.errors import UserError
from patcher.knobs.saving import as_variables, check_savable, is_profile, save_knobs
from patcher.launch.deployment import Deployment
from patcher.report.simulation_text import modelled_notice
from patcher.report.text import printable
from patcher.report.trace_text import trace_heading
from patcher.report.tuning_text import format_tuning
from patcher.results.tuning import Tuning
from patcher.sim.simulator import Simulator
from patcher.sim.tuning.merit import OBJECTIVES
from patcher.sim.tuning.trials import Problem
from patcher.sim.tuning.tuner import RUNS_PER_CORE, tune


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if args.env_file and not args.env_file.is_file():
        raise UserError(f"--env-file {args.env_file} is not a file")
    env_file = args.env_file or Path(".env")
    check_html(args, args.output, env_file)
    if args.output:
        check_savable(args.output, overwrite=args.force)
    deployment = Deployment(env_file, os.environ)
    current = deployment.settings(vars(args), args.profile)
    args.max_model_len = args.max_model_len or deployment.model_length()
    problem = _problem(args)

    # `docker stop` acts as Ctrl-C, even in a background job, which starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with Simulator(args.vllm) as simulator, progress_bar(0, "simulations") as advance:
        runs = args.runs or RUNS_PER_CORE * max(2, simulator.workers)
        tuning = tune(
            problem,
            current,
            simulator,
            runs,
            keep_requests=bool(args.html),
            progress=lambda: advance(1),
        )

    notice = modelled_notice(simulator.version, problem.machine.name)
    if args.json:
        trace = {"name": problem.trace.name, "synthetic": problem.trace.synthetic}
        about = {"vllm_version": simulator.version, "machine": asdict(problem.machine)}
        print(json.dumps({**tuning.as_json(), "trace": trace, **about}, indent=2))
    else:
        print(trace_heading(problem.trace), notice, "", format_tuning(tuning), "", sep="\n")
        variables = as_variables(tuning.winner.knobs)
        print(*(f"{name}={value}" for name, value in variables.items() if value), sep="\n")
    sys.stdout.flush()
    _save(args.output, args.force, tuning, deployment)
    if args.html:
        from patcher.report.html.pages import tuning_page

        write_html(args, tuning_page(problem.trace, tuning, problem.targets, notice))
    return 128 + signal.SIGINT if tuning.interrupted else 0


def _problem(args: argparse.Namespace) -> Problem:
    targets = targets_from_arguments(args)
    if targets is None:
        raise UserError("there is nothing to tune for; give --ttft-ms, --tpot-ms or both")
    if not args.share:
        raise UserError("--share must be above 0")
    graded = targets.ttft_ideal_ms or targets.tpot_ideal_ms
    objective = args.objective or ("score" if graded else "share")
    machine, trace = machine_from_arguments(args), trace_from_arguments(args)
    options = engine_options(args)
    return Problem(trace, machine, targets, objective, args.share, options, args.short_tokens)


def _save(path: Path | None, force: bool, tuning: Tuning, deployment: Deployment) -> None:
    if path is None:
        print("\nNothing was saved; --output .env saves this setting.", file=sys.stderr)
        return
    save_knobs(path, tuning.winner.knobs, overwrite=force)
    lines = [f"Wrote {path}"]
    if is_profile(path):
        lines.append(f"For Compose, keep it in configs/ and set PROFILE=/configs/{path.name}")
    lines += [f"warning: {each}" for each in deployment.obstacles(path, tuning.winner.knobs)]
    print("", *map(printable, lines), sep="\n", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-prefill tune",
        description=__doc__,
        epilog="The knobs describe the current setting, for comparison; they pin nothing.",
    )
    add_trace_arguments(parser)
    add_target_arguments(parser)
    search = parser.add_argument_group("search")
    search.add_argument(
        "--objective",
        choices=OBJECTIVES,
        help="the share of requests inside the targets, the highest rate that holds --share, "
        "or the graded score (default: score if there is an ideal time, else share)",
    )
    search.add_argument(
        "--share",
        type=share,
        default=0.9,
        help="of requests that must be inside the targets (default: 90%%)",
    )
    search.add_argument(
        "--runs",
        type=positive_int,
        metavar="N",
        help=f"search effort, in simulations (default: {RUNS_PER_CORE} for each core)",
    )
    add_machine_arguments(parser)
    add_knob_arguments(parser)
    parser.add_argument(
        "--env-file", type=Path, metavar="FILE", help="holds the current setting (default: .env)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="save the winner: as a profile if FILE ends in .yaml, else as .env lines",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_html_arguments(parser)
    return parser
