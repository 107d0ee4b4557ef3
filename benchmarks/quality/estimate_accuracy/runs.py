"""The measured runs, and what has to be assumed about them.

The table records no settings. Most runs come from SemiAnalysisAI/InferenceX, whose scripts give
the assumptions here; the rest are taken to be alike.
"""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from patcher.lab.engine.shape import ModelShape
from patcher.lab.sim.estimate.config import read_config
from patcher.lab.sim.estimate.gpus import GPUS
from patcher.lab.sim.estimate.precision import quantised
from patcher.lab.sim.estimate.roofline import Deployment, Estimate

BUDGET = 8192
REQUESTS_PER_CLIENT = 10  # All clients start at once.
SHORTEST = 0.8  # Lengths are uniform from this share of the nominal one up to it.
_MEMORY_SHARE = 0.9


@dataclass(frozen=True)
class MeasuredRun:
    pair: str
    title: str
    estimate: Estimate
    shape: ModelShape
    prompt_tokens: int
    output_tokens: int
    clients: int
    ttft_s: float
    tpot_s: float


def read_runs(table: Path, models: Path) -> list[MeasuredRun]:
    with table.open(newline="") as file:
        return [_run(row, models) for row in csv.DictReader(file)]


def _run(row: dict[str, str], models: Path) -> MeasuredRun:
    model, gpu, precision, gpus = (row[k] for k in ("model", "gpu", "precision", "tensor_parallel"))
    prompt, output, clients = (row[k] for k in ("prompt_tokens", "output_tokens", "concurrency"))
    return MeasuredRun(
        f"{model} on {gpu}",
        f"{model} {precision}, {gpus} x {gpu}, {clients} x {prompt}/{output}",
        *_estimate(models / model, gpu, precision, int(gpus)),
        int(prompt),
        int(output),
        int(clients),
        float(row["ttft_ms"]) / 1e3,
        float(row["tpot_ms"]) / 1e3,
    )


@cache
def _estimate(model: Path, name: str, precision: str, gpus: int) -> tuple[Estimate, ModelShape]:
    config, gpu = read_config(model), GPUS[name]
    if precision != "bf16":
        config = quantised(config, precision)
    is_dense = not config.get("num_experts_per_tok")
    fp8_cache = precision in ("fp8", "fp4") and (is_dense or gpu.generation == "blackwell")
    estimate = Estimate(config, Deployment(gpu, gpus, _MEMORY_SHARE, 1 if fp8_cache else 2))
    return estimate, estimate.shape()
