"""The arguments that choose what is simulated: the cost model and the vLLM."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from patcher.cli.numbers import positive_float, positive_int, share, token_count
from patcher.errors import UserError
from patcher.sim.cost import BUILT_IN, REFERENCE, Machine
from patcher.sim.estimate.config import read_config
from patcher.sim.estimate.gpus import GPUS, choose_gpu
from patcher.sim.estimate.roofline import Deployment, estimate_machine
from patcher.sim.machines import find_machine, reshaped

_GPU_FIGURES = {
    "tflops": "dense 16-bit TFLOPS",
    "bandwidth_gb_s": "memory bandwidth",
    "memory_gib": "memory",
    "link_gb_s": "bandwidth to another GPU, one way",
}
_FOR_AN_ESTIMATE = (
    "gpu",
    *(f"gpu_{figure}" for figure in _GPU_FIGURES),
    "tensor_parallel_size",
    "gpu_memory_utilization",
    "kv_cache_dtype",
)


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("modelled machine")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--cost-model",
        metavar="NAME|FILE",
        help=f"{' or '.join(BUILT_IN)}, or a file from `calibrate` (default: {REFERENCE.name})",
    )
    source.add_argument(
        "--model-config",
        type=Path,
        metavar="PATH",
        help="estimate the cost model from this config.json or model folder, and --gpu",
    )
    group.add_argument("--kv-tokens", type=token_count, metavar="N", help="KV cache size")
    group.add_argument("--max-model-len", type=token_count, metavar="N")
    group.add_argument("--block-size", type=token_count, metavar="N", help="tokens in a KV block")
    group.add_argument(
        "--hybrid",
        action=argparse.BooleanOptionalAction,
        help="the model has recurrent layers, so chunks are whole blocks",
    )
    group.add_argument(
        "--vllm",
        metavar="VERSION",
        help="whose scheduler runs (default: the installed one, else the newest tested)",
    )
    group.add_argument("--async-scheduling", action=argparse.BooleanOptionalAction, default=True)
    group.add_argument("--scheduling-policy", choices=("fcfs", "priority"), default="fcfs")
    _add_estimate_arguments(parser)


def _add_estimate_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --model-config")
    group.add_argument("--gpu", type=str.lower, metavar="NAME", help=", ".join(GPUS))
    for figure, meaning in _GPU_FIGURES.items():
        flag = f"--gpu-{figure.replace('_', '-')}"
        group.add_argument(flag, type=positive_float, metavar="X", help=f"your GPU's {meaning}")
    group.add_argument("--tensor-parallel-size", type=positive_int, metavar="N")
    group.add_argument(
        "--gpu-memory-utilization",
        type=share,
        metavar="SHARE",
        help=f"default: {Deployment.memory_utilization}",
    )
    group.add_argument("--kv-cache-dtype", choices=("auto", "fp8"))


def machine_from_arguments(args: argparse.Namespace) -> Machine:
    return reshaped(machine_before_reshaping(args), **shape_from_arguments(args))


def machine_before_reshaping(args: argparse.Namespace) -> Machine:
    if args.model_config:
        return estimate_machine(read_config(args.model_config), _deployment(args))
    refuse_flags(args, _FOR_AN_ESTIMATE, "needs --model-config")
    return find_machine(REFERENCE.name if args.cost_model is None else args.cost_model)


def shape_from_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of the model's shape that the user set."""
    names = ("kv_tokens", "max_model_len", "block_size", "hybrid")
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def refuse_a_machine(args: argparse.Namespace, reason: str) -> None:
    refuse_flags(args, ("cost_model", "model_config", *_FOR_AN_ESTIMATE), reason)


def refuse_flags(args: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    """A flag that would be ignored is an error."""
    for name in names:
        if getattr(args, name) is not None:
            raise UserError(f"--{name.replace('_', '-')} {reason}")


def engine_options(args: argparse.Namespace) -> dict[str, object]:
    return {"async_scheduling": args.async_scheduling, "scheduling_policy": args.scheduling_policy}


def _deployment(args: argparse.Namespace) -> Deployment:
    gpu = choose_gpu(args.gpu, **{name: getattr(args, f"gpu_{name}") for name in _GPU_FIGURES})
    deployment = Deployment(
        gpu, args.tensor_parallel_size or 1, kv_value_bytes=1 if args.kv_cache_dtype == "fp8" else 2
    )
    if args.gpu_memory_utilization is None:
        return deployment
    return replace(deployment, memory_utilization=args.gpu_memory_utilization)
