"""The replicas that `plan` may choose from: each GPU named, in each layout."""

import argparse
import sys
from dataclasses import dataclass, field, replace
from itertools import product

from patcher.cli.machine_arguments import (
    GPU_FIGURE_FLAGS,
    deployment_from_arguments,
    length_notes,
    machine_from_arguments,
    model_from_arguments,
    refuse_flags,
    release_from_arguments,
    shape_from_arguments,
)
from patcher.errors import UserError
from patcher.lab.report.text import printable
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.estimate.accuracy import EXPECTED_ERROR, rough_spots
from patcher.lab.sim.estimate.config import DoesNotFit, ModelConfig, is_hub_name
from patcher.lab.sim.estimate.length import overrides_for
from patcher.lab.sim.estimate.precision import has_fp8_cache
from patcher.lab.sim.estimate.roofline import estimate_machine
from patcher.lab.sim.estimate.stack import Kind, count_layers
from patcher.lab.sim.machines import reshaped
from patcher.lab.sim.planning.search import Replica
from patcher.lab.workload import Trace

_SIZES = (1, 2, 4, 8)
_OF_ONE_LAYOUT = ("kv_tokens", "block_size")


@dataclass
class Choices:
    source: str
    vllm: str
    gpus: list[str] = field(default_factory=list)
    replicas: list[Replica] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    hub_name: str | None = None
    notes: list[str] = field(default_factory=list)
    overrides: dict[str, str] = field(default_factory=dict)  # Of the model's config.


def choices_from_arguments(args: argparse.Namespace, trace: Trace) -> Choices:
    choices = _estimated(args, trace) if args.model_config else _calibrated(args)
    if machines := [each.machine for each in choices.replicas if not each.fp8]:
        choices.notes += length_notes(trace, max(machines, key=lambda m: m.shape.max_model_len))
    return choices


def _calibrated(args: argparse.Namespace) -> Choices:
    if not args.cost_model:
        raise UserError("give --model-config with --gpu, or a calibrated --cost-model")
    # A cost model says nothing of its GPUs, so the user may.
    gpu, ranks = args.gpu or "gpu", args.data_parallel_size or 1
    rest = argparse.Namespace(**vars(args) | {"gpu": None, "tensor_parallel_size": None})
    machine = machine_from_arguments(rest)
    replica = Replica(gpu, (args.tensor_parallel_size or 1) * ranks, machine, ranks=ranks)
    return Choices(machine.name, release_from_arguments(args), [gpu], [replica])


def _estimated(args: argparse.Namespace, trace: Trace) -> Choices:
    config = model_from_arguments(args)
    names = dict.fromkeys(each.strip() for each in args.gpu.split(",")) if args.gpu else [None]
    layouts = _layouts(args, config)
    if len(names) > 1:
        refuse_flags(args, GPU_FIGURE_FLAGS, "describes one GPU, and --gpu names several")
    if len(names) * len(layouts) > 1:
        refuse_flags(args, _OF_ONE_LAYOUT, "needs one --gpu and --tensor-parallel-size")
    choices = Choices(f"{config.name} (data sheet; {EXPECTED_ERROR})", release_from_arguments(args))
    if is_hub_name(args.model_config) and not args.quantization:
        choices.hub_name = args.model_config
    choices.overrides = overrides_for(config, args.max_model_len or 0)
    if any(key.endswith("rope_type") for key in choices.overrides):
        choices.notes.append(
            f"{args.max_model_len:,} tokens are more than the model's own length, so this plans "
            "and saves YaRN rope scaling. That changes the output; see the model's card."
        )
    may_narrow = not (args.kv_cache_dtype or args.kv_tokens or has_fp8_cache(config))
    notes = []
    for name in names:
        gpu, reasons = deployment_from_arguments(args, name, 1).gpu, []
        for (size, ranks), fp8 in product(layouts, {False, may_narrow and gpu.has_fp8}):
            deployment = deployment_from_arguments(args, name, size, ranks)
            try:
                narrowed = replace(deployment, kv_value_bytes=1) if fp8 else deployment
                machine = _sized(estimate_machine(config, narrowed), args, trace)
                choices.replicas.append(Replica(gpu.name, size * ranks, machine, 1, ranks, fp8))
            except DoesNotFit as reason:
                reasons += [] if fp8 else [f"{gpu.name}: {reason}"]
        choices.gpus.append(gpu.name)
        choices.ruled_out += reasons[-1:] if len(reasons) == len(layouts) else []
        notes += rough_spots(config, gpu, max(ranks for _, ranks in layouts))
    for note in dict.fromkeys(notes):
        print(printable(f"note: {note}"), file=sys.stderr)
    return choices


def _layouts(args: argparse.Namespace, config: ModelConfig) -> list[tuple[int, int]]:
    """Tensor and data parallel sizes, within one host. Giving either size pins the layout."""
    if args.tensor_parallel_size or args.data_parallel_size:
        return [(args.tensor_parallel_size or 1, args.data_parallel_size or 1)]
    ranks = _SIZES[1:] if count_layers(config)[Kind.EXPERTS] else ()
    return [*((1, count) for count in ranks), *((size, 1) for size in _SIZES)]


def _sized(machine: Machine, args: argparse.Namespace, trace: Trace) -> Machine:
    """Lowers the model length to what the cache holds, if the trace allows."""
    changes = shape_from_arguments(args)
    room = changes.get("kv_tokens", machine.shape.kv_tokens)
    longest = max(request.prompt_tokens + request.output_tokens for request in trace.requests)
    if room < (needed := args.max_model_len or min(longest, machine.shape.max_model_len)):
        raise DoesNotFit(f"its KV cache holds {room:,} tokens, and one request needs {needed:,}")
    return reshaped(machine, **{"max_model_len": min(room, machine.shape.max_model_len)} | changes)
