"""What a data sheet says about a GPU."""

import re
from dataclasses import dataclass, replace
from functools import partial

from patcher.errors import UserError
from patcher.lab.sim.cost import DefaultGraphs


@dataclass(frozen=True)
class Gpu:
    name: str
    tflops: float  # Dense 16-bit with 32-bit accumulation: half the figure "with sparsity".
    bandwidth_gb_s: float
    memory_gib: float  # As the driver reports it, which is less than the name says.
    link_gb_s: float = 32  # To another GPU, one way. This default is PCIe 4.0 x16.
    has_fp8: bool = False
    has_fp4: bool = False
    host_gb_s: float = 32  # PCIe, one way.
    # Whose fitted efficiencies apply. None: no runs were fitted, so Hopper's stand in.
    generation: str | None = None

    def defaults_in(self, vllm: str) -> tuple[int, int]:
        """The budget and sequences of `EngineArgs.get_batch_defaults`, for the API server."""
        if self.memory_gib >= 160 and is_at_least(vllm, "0.28"):
            return 16384, 1024
        if self.memory_gib >= 70 and "a100" not in self.name:
            return 8192, 1024
        return 2048, 256

    def graphs_in(self, vllm: str) -> DefaultGraphs:
        is_coarse = self.generation == "blackwell" and is_at_least(vllm, "0.36")
        return DefaultGraphs.COARSE_GRID if is_coarse else DefaultGraphs.BY_SEQUENCES


def is_at_least(vllm: str, release: str) -> bool:
    own, other = ([int(number) for number in re.findall(r"\d+", each)] for each in (vllm, release))
    return own >= other


_ada = partial(Gpu, has_fp8=True)
_hopper = partial(Gpu, has_fp8=True, host_gb_s=64)
_blackwell = partial(Gpu, has_fp8=True, has_fp4=True, host_gb_s=64)
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a10", 125, 600, 22.5),
        Gpu("a100-40gb", 312, 1555, 39.5, 300),
        Gpu("a100-80gb", 312, 2039, 79.2, 300),
        _blackwell("b200", 2250, 7700, 178.4, 900, generation="blackwell"),
        _blackwell("b300", 2250, 7750, 268.0, 900, generation="blackwell"),
        _hopper("h100", 989, 3350, 79.2, 450, generation="hopper"),
        _hopper("h100-pcie", 756, 2000, 79.2, 64),
        _hopper("h200", 989, 4800, 139.8, 450, generation="hopper"),
        _ada("l4", 121, 300, 22.0),
        _ada("l40s", 362, 864, 44.4),
        _ada("rtx-4090", 165, 1008, 23.5),
        _blackwell("rtx-5090", 210, 1792, 31.4, 64),
        _blackwell("rtx-pro-6000", 504, 1792, 95.0, 64),
    )
}
_NEEDED = ("tflops", "bandwidth_gb_s", "memory_gib")


def choose_gpu(name: str | None, **figures: float | None) -> Gpu:
    """A GPU of the table, with any figures replaced, or one described by figures alone."""
    given = {key: value for key, value in figures.items() if value is not None}
    if name is None:
        if missing := [f"--gpu-{key.replace('_', '-')}" for key in _NEEDED if key not in given]:
            raise UserError(
                f"name a GPU with --gpu ({', '.join(GPUS)}), or give {', '.join(missing)}"
            )
        gpu = Gpu("custom-gpu", 0, 0, 0)
    elif name in GPUS:
        gpu = GPUS[name]
    else:
        raise UserError(
            f"no data sheet for the GPU {name!r}; choose from {', '.join(GPUS)}, or leave out "
            "--gpu and give --gpu-tflops, --gpu-bandwidth-gb-s and --gpu-memory-gib"
        )
    return replace(gpu, **given)  # type: ignore[arg-type]
