"""The arguments that choose what is simulated: the cost model and the vLLM."""

import argparse
import sys
from collections.abc import Mapping
from math import ceil
from typing import Any

from patcher.cli.draft_arguments import add_draft_arguments, drafts_from_arguments
from patcher.cli.numbers import positive_float, positive_int, share, token_count
from patcher.errors import UserError
from patcher.lab.report.text import printable
from patcher.lab.sim.cost import BUILT_IN, REFERENCE, Machine
from patcher.lab.sim.estimate.accuracy import rough_spots
from patcher.lab.sim.estimate.config import ModelConfig, find_config
from patcher.lab.sim.estimate.gpus import GPUS, choose_gpu
from patcher.lab.sim.estimate.precision import QUANTIZATIONS, quantised
from patcher.lab.sim.estimate.roofline import Deployment, estimate_machine
from patcher.lab.sim.machines import find_machine, reshaped
from patcher.lab.workload import Trace
from patcher.rewrite.install import find_install
from patcher.rewrite.releases import TESTED_RELEASES

_GPU_FIGURES = {
    "tflops": "dense 16-bit TFLOPS",
    "bandwidth_gb_s": "memory bandwidth",
    "memory_gib": "memory",
    "link_gb_s": "bandwidth to another GPU, one way",
}
GPU_FIGURE_FLAGS = tuple(f"gpu_{figure}" for figure in _GPU_FIGURES)
_FOR_AN_ESTIMATE = (
    "gpu",
    *GPU_FIGURE_FLAGS,
    "tensor_parallel_size",
    "gpu_memory_utilization",
    "kv_cache_dtype",
    "quantization",
)


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("modelled machine")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--cost-model",
        metavar="NAME|FILE",
        help=f"{', '.join(BUILT_IN)}, a file from `calibrate`, or a measured curve of step times "
        f"(default: {REFERENCE.name})",
    )
    source.add_argument(
        "--model-config",
        metavar="PATH|NAME",
        help="estimate the cost model from this config.json, model folder or Hugging Face name, "
        "and --gpu",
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
    add_draft_arguments(parser)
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
        help="default: the release's own",
    )
    group.add_argument("--kv-cache-dtype", choices=("auto", "fp8"))
    group.add_argument("--quantization", choices=QUANTIZATIONS, help="replaces the model's own")


def machine_from_arguments(args: argparse.Namespace) -> Machine:
    return reshaped(machine_before_reshaping(args), **shape_from_arguments(args))


def machine_before_reshaping(args: argparse.Namespace) -> Machine:
    if args.model_config:
        config = model_from_arguments(args)
        ranks = getattr(args, "data_parallel_size", 1)
        deployment = deployment_from_arguments(
            args, args.gpu, args.tensor_parallel_size or 1, ranks
        )
        machine = estimate_machine(config, deployment)
        for note in rough_spots(config, deployment.gpu, ranks):
            print(printable(f"note: {note}"), file=sys.stderr)
        return machine
    refuse_flags(args, _FOR_AN_ESTIMATE, "needs --model-config")
    return find_machine(REFERENCE.name if args.cost_model is None else args.cost_model)


def shape_from_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of the model's shape that the user set, or that a recording's drafts do."""
    names = ("kv_tokens", "max_model_len", "block_size", "hybrid")
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    return given | drafts_from_arguments(args)


def length_notes(trace: Trace, machine: Machine) -> list[str]:
    sizes, length = (
        [r.prompt_tokens + r.output_tokens for r in trace.requests],
        machine.shape.max_model_len,
    )
    if not (over := sum(size > length for size in sizes)):
        return []
    return [
        f"Of {len(sizes):,} requests, {over:,} are over the model length of {length:,}, and fail. "
        f"To serve them all, pass --max-model-len {ceil(max(sizes) / 1024) * 1024}."
    ]


def refuse_a_machine(args: argparse.Namespace, reason: str) -> None:
    refuse_flags(args, ("cost_model", "model_config", *_FOR_AN_ESTIMATE), reason)


def refuse_flags(args: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    """A flag that would be ignored is an error."""
    for name in names:
        if getattr(args, name) is not None:
            raise UserError(f"--{name.replace('_', '-')} {reason}")


def engine_options(
    args: argparse.Namespace, recorded: Mapping[str, object] | None = None
) -> dict[str, object]:
    """A flag that was given overrides what a recording says."""
    usual: dict[str, object] = {"async_scheduling": True, "scheduling_policy": "fcfs"}
    given = {name: value for name in usual if (value := getattr(args, name)) is not None}
    return {**usual, **(recorded or {}), **given}


def model_from_arguments(args: argparse.Namespace) -> ModelConfig:
    config = find_config(str(args.model_config))
    return quantised(config, args.quantization) if args.quantization else config


def deployment_from_arguments(
    args: argparse.Namespace, gpu: str | None, count: int, ranks: int = 1
) -> Deployment:
    return Deployment(
        choose_gpu(gpu, **{name: getattr(args, f"gpu_{name}") for name in _GPU_FIGURES}),
        count,
        args.gpu_memory_utilization,
        kv_value_bytes=1 if args.kv_cache_dtype == "fp8" else 2,
        vllm=release_from_arguments(args),
        data_parallel=ranks,
    )


def release_from_arguments(args: argparse.Namespace) -> str:
    try:
        return args.vllm or find_install().version
    except UserError:
        return TESTED_RELEASES[-1]
