"""Find how many of which GPU meet latency targets on a trace. Times are modelled."""

import argparse
import json
import os
import signal
import sys

from patcher.cli.html_arguments import check_html, write_html
from patcher.cli.machine_arguments import add_machine_arguments, engine_options
from patcher.cli.numbers import non_negative_float, positive_float, positive_int
from patcher.cli.progress import search_progress
from patcher.cli.replica_arguments import Choices, choices_from_arguments
from patcher.cli.search_arguments import add_search_arguments
from patcher.cli.target_arguments import add_target_arguments, targets_from_arguments
from patcher.cli.trace_arguments import (
    add_pacing_arguments,
    add_trace_arguments,
    trace_from_arguments,
)
from patcher.errors import UserError
from patcher.lab.report.plan_text import format_plan
from patcher.lab.report.simulation_text import modelled_notice
from patcher.lab.report.text import printable
from patcher.lab.report.trace_text import trace_heading
from patcher.lab.results.plan import Option
from patcher.lab.sim.estimate.length import OVERRIDDEN
from patcher.lab.sim.planning.planner import Planner, Question
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Trace
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.fleet import IMAGE, Fleet
from patcher.serve.knobs.saving import as_kubernetes, check_savable, is_profile, save_knobs
from patcher.serve.knobs.vllm_flags import Flags
from patcher.serve.launch.deployment import Deployment


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    _check(args)
    targets, trace = targets_from_arguments(args), _trace(args)
    if targets is None:
        raise UserError("there is nothing to plan for; give --ttft-ms, --tpot-ms or both")
    choices = choices_from_arguments(args, trace)
    if args.price and (odd := set(args.price) ^ set(choices.gpus)):
        raise UserError(f"--price must name exactly the GPUs planned for; see {min(odd)}")
    question = Question(
        trace,
        targets,
        args.share,
        choices.replicas,
        args.max_gpus,
        args.host_gib_per_gpu,
        args.price or {},
        engine_options(args),
        args.short_tokens,
        choices.vllm,
    )
    planner = Planner(question)
    planner.ruled_out += choices.ruled_out
    notice = modelled_notice(choices.vllm, choices.source)
    if not args.json:
        print(trace_heading(trace), notice, *choices.notes, "", sep="\n", flush=True)
    plan = planner.outcome()
    if planner.replicas:
        with search_progress() as progress, Simulator(args.vllm) as simulator:
            plan = planner.plan(simulator, progress)

    if args.json:
        about: dict[str, object] = {"trace": {"name": trace.name, "synthetic": trace.synthetic}}
        about |= {
            "vllm_version": choices.vllm,
            "cost_model": choices.source,
            "notes": choices.notes,
        }
        print(json.dumps(plan.as_json() | about, indent=2))
    else:
        print(format_plan(plan))
    sys.stdout.flush()
    if args.html:
        from patcher.lab.report.html.plan import plan_page

        write_html(args, plan_page(trace, plan, " ".join([notice, *choices.notes])))
    if not plan.options:
        return 1
    _save(args, plan.options[0], choices)
    return 128 + signal.SIGINT if plan.interrupted else 0


def _check(args: argparse.Namespace) -> None:
    if not args.share:
        raise UserError("--share must be above 0")
    check_html(args, args.output)
    if args.output and is_profile(args.output) and not args.kubernetes:
        raise UserError("a profile has no place for a fleet; add --kubernetes, or save to .env")
    if args.output:
        check_savable(args.output, overwrite=args.force, kubernetes=args.kubernetes)


def _trace(args: argparse.Namespace) -> Trace:
    trace = trace_from_arguments(args)
    if args.rate is None:
        return trace
    if trace.is_closed_loop or not (span_s := trace.requests[-1].arrival_s):
        raise UserError("--rate needs arrival times; give sessions or a burst --concurrency")
    return trace.scale_time((len(trace.requests) - 1) / span_s / args.rate)


def _save(args: argparse.Namespace, best: Option, choices: Choices) -> None:
    fleet, flags = _server(args, best, choices)
    if choices.replicas[0].machine.shape.draft_tokens:
        print(
            "\nThis fleet uses speculative decoding: add your --speculative-config.",
            file=sys.stderr,
        )
    if args.output is None:
        if args.kubernetes and not args.json:
            print("", as_kubernetes(best.knobs, flags, args.kubernetes, fleet), sep="\n", end="")
        print("\nNothing was saved; --output .env saves the first fleet.", file=sys.stderr)
        return
    save_knobs(
        args.output,
        best.knobs,
        overwrite=args.force,
        kubernetes=args.kubernetes,
        flags=flags,
        fleet=fleet,
    )
    lines = [f"Wrote {args.output}, for vLLM {choices.vllm}"]
    if not args.kubernetes:
        obstacles = Deployment(args.output, os.environ).obstacles(args.output, best.knobs)
        lines += [f"warning: {each}" for each in obstacles]
        if choices.vllm not in (image := EnvFile(args.output).variables().get(IMAGE, "")):
            lines.append(f"warning: {IMAGE} is {image or 'unset'}; name an image of that release")
    if not choices.hub_name:
        checkpoint = f", as an {args.quantization} checkpoint" if args.quantization else ""
        lines.append(f"Set MODEL yourself, to the model that was planned for{checkpoint}")
    if best.routing:
        start = "put vllm-router in front" if args.kubernetes else "run `make up ROUTER=1`"
        lines.append(f"To route by {best.routing}, {start}")
    if best.routing and not args.kubernetes:
        lines.append(f"Compose needs all {best.gpus} GPUs in one host; else use --kubernetes")
    if best.routing == "consistent_hash":
        lines.append("Clients must name their session in the X-Session-ID header")
    print("", *map(printable, lines), sep="\n", file=sys.stderr)


def _server(args: argparse.Namespace, best: Option, choices: Choices) -> tuple[Fleet, Flags]:
    """All that was modelled. None unsets what an earlier file may hold."""
    options: dict[str, object] = {"max_model_len": best.max_model_len}
    flags = {
        **best.vllm_flags,
        "scheduling_policy": None if args.scheduling_policy == "fcfs" else args.scheduling_policy,
        "no_async_scheduling": None if args.async_scheduling else True,
    }
    if args.model_config:  # A calibrated cost model does not say how its server was started.
        # Where the cache is the limit, vLLM knows its size better than the estimate does.
        options["max_model_len"] = args.max_model_len or "auto"
        options["gpu_memory_utilization"] = args.gpu_memory_utilization
        flags["kv_cache_dtype"] = args.kv_cache_dtype
        flags |= dict.fromkeys(OVERRIDDEN) | choices.overrides
        flags["enable_expert_parallel"] = best.data_parallel_size > 1 or None
    image = args.model_config and f"vllm/vllm-openai:v{choices.vllm.partition('+')[0]}"
    sizes = best.tensor_parallel_size, best.replicas
    return Fleet(
        choices.hub_name, *sizes, best.routing, best.data_parallel_size, options, image
    ), flags


def _prices(text: str) -> dict[str, float]:
    pairs = [each.partition("=") for each in text.lower().split(",")]
    return {gpu.strip(): positive_float(price) for gpu, _, price in pairs}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-prefill plan",
        description=__doc__,
        epilog="--gpu takes a list, such as h100,h200. A parallel size pins the layout.",
    )
    add_trace_arguments(parser)
    add_pacing_arguments(parser)
    add_target_arguments(parser)
    group = parser.add_argument_group("fleet")
    group.add_argument(
        "--rate", type=positive_float, metavar="X", help="play the trace at X requests a second"
    )
    group.add_argument(
        "--price", type=_prices, metavar="GPU=X,...", help="for an hour (default: rank by GPUs)"
    )
    group.add_argument(
        "--max-gpus", type=positive_int, default=64, metavar="N", help="default: %(default)s"
    )
    group.add_argument(
        "--host-gib-per-gpu",
        type=non_negative_float,
        default=128,
        metavar="GIB",
        help="host memory that a KV tier may take; 0 for none (default: %(default)s)",
    )
    group.add_argument(
        "--data-parallel-size", type=positive_int, metavar="N", help="ranks of an MoE model"
    )
    add_machine_arguments(parser)
    add_search_arguments(parser, "the first fleet as .env lines")
    return parser
