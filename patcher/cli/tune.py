"""Find the policy and knobs that best meet latency targets on a trace. Times are modelled."""

import argparse
import json
import os
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path

from patcher.cli.fleet_arguments import add_fleet_arguments
from patcher.cli.html_arguments import check_html, write_html
from patcher.cli.knob_arguments import add_knob_arguments
from patcher.cli.machine_arguments import add_machine_arguments
from patcher.cli.numbers import positive_float, positive_int
from patcher.cli.progress import search_progress
from patcher.cli.search_arguments import add_search_arguments
from patcher.cli.target_arguments import add_target_arguments
from patcher.cli.trace_arguments import add_pacing_arguments, add_trace_arguments
from patcher.cli.tune_problem import Question, question_from_arguments
from patcher.errors import UserError
from patcher.lab.report.reproduction_text import format_reproduction
from patcher.lab.report.simulation_text import modelled_notice
from patcher.lab.report.text import printable
from patcher.lab.report.trace_text import trace_heading
from patcher.lab.report.tuning_text import format_tuning
from patcher.lab.results import Summary
from patcher.lab.results.summarise import summarise
from patcher.lab.results.tuning import Tuning
from patcher.lab.sim.simulator import Simulator
from patcher.lab.sim.tuning.merit import OBJECTIVES
from patcher.lab.sim.tuning.tuner import DEFAULT_RUNS, tune
from patcher.serve.knobs.saving import (
    as_kubernetes,
    as_variables,
    check_savable,
    is_profile,
    save_knobs,
)
from patcher.serve.knobs.vllm_flags import SWITCHES, VARIABLE, as_words
from patcher.serve.launch.deployment import Deployment


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if args.env_file and not args.env_file.is_file():
        raise UserError(f"--env-file {args.env_file} is not a file")
    env_file = args.env_file or Path(".env")
    check_html(args, args.output, env_file)
    if args.output:
        check_savable(args.output, overwrite=args.force, kubernetes=args.kubernetes)
    deployment = Deployment(env_file, os.environ)
    question = question_from_arguments(args, env_file, deployment)

    with Simulator(question.vllm_version) as simulator:
        problem = replace(question.problem, vllm=simulator.version)
        notices = [modelled_notice(simulator.version, problem.machine.name), *question.notes]
        if problem.replicas > 1:
            notices.append(f"{problem.replicas} replicas, routed by {problem.routing}.")
        if problem.ranks > 1:
            notices.append(f"A server has {problem.ranks} data-parallel ranks that step together.")
        reproduction = _reproduce(question, simulator)
        if not args.json:
            print(trace_heading(problem.trace), *map(printable, notices), "", sep="\n")
            if reproduction:
                print(format_reproduction(*reproduction), end="\n\n")
            sys.stdout.flush()
        with search_progress() as progress:
            tuning = tune(
                problem,
                question.current,
                simulator,
                args.runs,
                for_a_profile=bool(args.output and is_profile(args.output) and not args.kubernetes),
                keep_requests=bool(args.html),
                progress=progress,
            )

    if args.json:
        about = {
            "trace": {"name": problem.trace.name, "synthetic": problem.trace.synthetic},
            "vllm_version": simulator.version,
            "machine": asdict(problem.machine),
            "replicas": problem.replicas,
            "data_parallel_size": problem.ranks,
            "routing": problem.routing,
            "notes": question.notes,
            "reproduction": reproduction and {run["times"]: run for run in reproduction},
        }
        print(json.dumps({**tuning.as_json(), **about}, indent=2))
    else:
        print(format_tuning(tuning))
        if tuning.has_winner:
            print("", _as_lines(tuning, args.kubernetes), sep="\n")
    sys.stdout.flush()
    _save(args, tuning, deployment)
    if args.html:
        from patcher.lab.report.html.pages import tuning_page

        notice = " ".join(notices)
        write_html(args, tuning_page(problem.trace, tuning, problem.targets, notice, reproduction))
    if tuning.interrupted:
        return 128 + signal.SIGINT
    return 1 if args.output and not tuning.has_winner else 0


def _reproduce(question: Question, simulator: Simulator) -> tuple[Summary, Summary] | None:
    """A recording's measured figures, and the modelled ones under the same setting."""
    if question.check is None:
        return None
    (measured, job), problem = question.check, question.problem
    results = simulator.submit(job).result().results
    return measured, summarise(results, "modelled", problem.targets, problem.short_tokens)


def _as_lines(tuning: Tuning, kubernetes: str | None) -> str:
    knobs, flags = tuning.winner.knobs, tuning.winner.vllm_flags
    if kubernetes:
        return as_kubernetes(knobs, flags, kubernetes).rstrip()
    variables = as_variables(knobs) | {VARIABLE: " ".join(as_words(flags))}
    lines = [f"{name}={value}" for name, value in variables.items() if value]
    if (policy := tuning.winner.policy) != "stock":
        why = "PROFILE=stock only stops a default profile from adding knobs."
        lines.insert(0, f"# This runs the {policy} policy. {why}")
    return "\n".join(lines)


def _save(args: argparse.Namespace, tuning: Tuning, deployment: Deployment) -> None:
    path, knobs, flags = args.output, tuning.winner.knobs, tuning.winner.vllm_flags
    if not tuning.has_winner:
        lines = ["Nothing was saved, as no setting won. Raise --ttft-ms or --tpot-ms."]
    elif path is None:
        name = "values.yaml" if args.kubernetes else ".env"
        lines = [f"Nothing was saved; --output {name} saves this setting."]
    else:
        save_knobs(path, knobs, overwrite=args.force, kubernetes=args.kubernetes, flags=flags)
        lines = [f"Wrote {path}"]
        if needed := [each.since for each in SWITCHES if dict(each.flags).keys() & flags]:
            lines.append(f"Its flags need vLLM {max(needed)} or later; in Compose, set BASE_IMAGE")
        if is_profile(path) and not args.kubernetes:
            lines.append(f"For Compose, keep it in configs/ and set PROFILE=/configs/{path.name}")
        elif not args.kubernetes:
            lines.append("Compose reads it. For `vllm-prefill serve`, export its variables first")
        if not args.kubernetes:
            lines += [f"warning: {each}" for each in deployment.obstacles(path, knobs)]
    print("", *map(printable, lines), sep="\n", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-prefill tune",
        description=__doc__,
        epilog="Knobs that you give describe the current setting. They do not limit the search.",
    )
    add_trace_arguments(parser)
    add_pacing_arguments(parser)
    add_target_arguments(parser)
    search = parser.add_argument_group("search")
    search.add_argument(
        "--objective",
        choices=OBJECTIVES,
        help="the share of requests inside the targets, the highest rate that holds --share, "
        "the graded score, or good requests a second (default: goodput under --concurrency, "
        "else score if there is an ideal time, else share)",
    )
    search.add_argument(
        "--runs",
        type=positive_int,
        default=DEFAULT_RUNS,
        metavar="N",
        help="search effort, in simulations (default: %(default)s)",
    )
    search.add_argument(
        "--host-memory-gib",
        type=positive_float,
        metavar="N",
        help="also search the host-memory tier, up to N GiB for each replica",
    )
    add_machine_arguments(parser)
    add_fleet_arguments(parser)
    # Unless these are given, a recording says what they are.
    parser.set_defaults(async_scheduling=None, scheduling_policy=None, replicas=None)
    add_knob_arguments(parser)
    parser.add_argument(
        "--env-file", type=Path, metavar="FILE", help="holds the current setting (default: .env)"
    )
    add_search_arguments(parser, "the winner: as a profile if FILE ends in .yaml, else .env lines")
    return parser
