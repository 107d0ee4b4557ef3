"""The arguments that choose what is simulated: the cost model and the vLLM."""

import argparse
from dataclasses import replace

from patcher.cli.numbers import positive_int
from patcher.sim.cost import BUILT_IN, Machine


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("modelled machine")
    group.add_argument("--cost-model", choices=BUILT_IN, default="reference")
    group.add_argument("--kv-tokens", type=positive_int, metavar="N", help="KV cache size")
    group.add_argument("--max-model-len", type=positive_int, metavar="N")
    group.add_argument(
        "--vllm",
        metavar="VERSION",
        help="whose scheduler runs (default: the installed one, else the newest tested)",
    )
    group.add_argument("--async-scheduling", action=argparse.BooleanOptionalAction, default=True)
    group.add_argument("--scheduling-policy", choices=("fcfs", "priority"), default="fcfs")


def machine_from_arguments(args: argparse.Namespace) -> Machine:
    machine = BUILT_IN[args.cost_model]
    kv_tokens = args.kv_tokens or machine.shape.kv_tokens
    length = args.max_model_len or machine.shape.max_model_len
    return replace(machine, shape=replace(machine.shape, kv_tokens=kv_tokens, max_model_len=length))


def engine_options(args: argparse.Namespace) -> dict[str, object]:
    return {"async_scheduling": args.async_scheduling, "scheduling_policy": args.scheduling_policy}
