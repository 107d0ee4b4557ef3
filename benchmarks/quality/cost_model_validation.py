"""Predict public measurements of real vLLM with the cost model, on vLLM's real scheduler.

From the repository root: python -m benchmarks.quality.cost_model_validation [PART ...]
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from patcher.lab.report.text import format_table
from patcher.lab.sim.calibration.fit_recordings import Replayer, fit_recordings, modelled_seconds
from patcher.lab.sim.calibration.recordings import METRICS, Figure, read_recordings
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.estimate.config import ModelConfig
from patcher.lab.sim.estimate.gpus import GPUS
from patcher.lab.sim.estimate.roofline import Deployment, estimate_machine
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import load_trace

Row = dict[str, Any]

QWEN_3B = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 32768,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
SWEEPS = {"H100": "h100", "RTX5090": "rtx-5090"}
SINGLE_RUNS = {"RTX4090": "rtx-4090", "RTXPRO6000": "rtx-pro-6000"}
MEANS = {"avg_ttft": "TTFT", "avg_tpot": "TPOT", "avg_latency": "latency"}
FITTED_REQUESTS = 150


def validate_sweep(simulator: Simulator, data: Path, gpu: str) -> None:
    path = data / f"ppas_{gpu}_qwen2.5-3b_runs.jsonl"
    recordings = read_recordings(path)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    training = Replayer(simulator, [each for each in recordings if each.seed == 0])
    held_out = Replayer(simulator, [each for each in recordings if each.seed != 0])
    measured = [row for row in rows if row["seed"] != 0]
    sheet = estimate_machine(ModelConfig("Qwen2.5-3B", QWEN_3B), Deployment(GPUS[SWEEPS[gpu]]))
    # No prefix is shared, so larger blocks only round the KV size, and they replay much faster.
    sheet = replace(sheet, shape=replace(sheet.shape, block_size=256))
    print(f"\n{gpu}: {len(training.recordings)} runs of seed 0 to fit, {len(measured)} to predict")

    def report(title: str, machine: Machine) -> None:
        modelled = [
            {
                "avg_ttft": fmean(r.ttft_ms or 0 for r in run.results) / 1e3,
                "avg_tpot": fmean(r.tpot_ms or 0 for r in run.results) / 1e3,
                "avg_latency": fmean((r.finish_s or 0) - r.arrival_s for r in run.results),
            }
            for run in held_out.runs(machine)
        ]
        header = ["mean", "median error", "p90", "worst", "best budget", "worst loss", "fixed"]
        table = [
            [name, *errors(key, measured, modelled), *picks(key, measured, modelled, rows)]
            for key, name in MEANS.items()
        ]
        print(f"\n{title}: {coefficients(machine)}", format_table(header, table), sep="\n")

    report("data sheet", sheet)
    report("fitted", replace(sheet, cost=fit_recordings(training, sheet)[0]))
    five, _ = fit_recordings(training, sheet, add_optional=False)
    report("fitted, five coefficients only", replace(sheet, cost=five))


def errors(key: str, measured: Sequence[Row], modelled: Sequence[Row]) -> list[str]:
    each = sorted(abs(b[key] / a[key] - 1) for a, b in zip(measured, modelled, strict=True))
    return [f"{value:.1%}" for value in (median(each), each[len(each) * 9 // 10], each[-1])]


def picks(key: str, measured: Sequence[Row], modelled: Sequence[Row], rows: list[Row]) -> list[str]:
    """How often the model's best budget is the measured best, and what its worst pick costs.

    The last figure is the score of using no model: keep the budget that won on seed 0.
    """
    cases = defaultdict(list)
    for row, prediction in zip(measured, modelled, strict=True):
        cases[row["phase_schedule"], row["seed"]].append((row, prediction))
    losses, fixed_hits = [], 0
    for (load, _), pairs in cases.items():
        best = min((row for row, _ in pairs), key=lambda row: row[key])
        picked, _ = min(pairs, key=lambda pair: pair[1][key])
        losses.append(picked[key] / best[key] - 1)
        seed_0 = (row for row in rows if (row["phase_schedule"], row["seed"]) == (load, 0))
        fixed_hits += min(seed_0, key=lambda row: row[key])["config_name"] == best["config_name"]
    return [f"{losses.count(0)}/{len(cases)}", f"{max(losses):.1%}", f"{fixed_hits}/{len(cases)}"]


def validate_single_run(simulator: Simulator, data: Path, gpu: str) -> None:
    meta = json.loads((data / f"llmservingsim_{gpu}_llama8b_meta.json").read_text())
    settings = meta["engine_kwargs"]
    [whole] = read_recordings(
        data / f"llmservingsim_{gpu}_llama8b_requests.jsonl",
        settings["max_num_batched_tokens"],
        settings["max_num_seqs"],
        load_trace(str(data / "llmservingsim_workload_block16.jsonl")),
    )
    deployment = Deployment(GPUS[SINGLE_RUNS[gpu]], memory_utilization=0.9)
    sheet = estimate_machine(ModelConfig("Llama-3.1-8B", LLAMA_8B), deployment)
    kv_tokens = meta.get("kv_cache", {}).get("num_kv_tokens")
    print(f"\n{gpu}: KV tokens estimated {sheet.shape.kv_tokens}, recorded {kv_tokens}")
    shape = replace(
        sheet.shape,
        kv_tokens=kv_tokens or sheet.shape.kv_tokens,
        max_model_len=settings["max_model_len"] or sheet.shape.max_model_len,
    )
    sheet = replace(sheet, shape=shape)
    early = [f for f in whole.figures if f.requests.stop <= FITTED_REQUESTS]
    late = [f for f in whole.figures if f not in early]
    cost, _ = fit_recordings(Replayer(simulator, [replace(whole, figures=early)]), sheet, rounds=1)

    def report(title: str, machine: Machine, figures: Sequence[Figure]) -> None:
        [run] = Replayer(simulator, [whole]).runs(machine)
        table = []
        for metric in METRICS:
            groups = [figure for figure in figures if figure.metric == metric]
            measured = fmean(figure.seconds for figure in groups)
            modelled = fmean(modelled_seconds(figure, run.results) for figure in groups)
            times = (f"{seconds * 1e3:,.1f}" for seconds in (measured, modelled))
            table.append([metric.upper(), *times, f"{modelled / measured - 1:+.1%}"])
        header = ["mean", "measured ms", "modelled ms", "error"]
        print(f"\n{title}: {coefficients(machine)}", format_table(header, table), sep="\n")

    report("data sheet, all requests", sheet, whole.figures)
    report(f"fitted on the first {FITTED_REQUESTS}, the rest", replace(sheet, cost=cost), late)


def coefficients(machine: Machine) -> str:
    return " ".join(f"{name}={value:.3g}" for name, value in vars(machine.cost).items() if value)


def main() -> None:
    parts: dict[str, Callable[[Simulator, Path, str], None]] = {
        **dict.fromkeys(SWEEPS, validate_sweep),
        **dict.fromkeys(SINGLE_RUNS, validate_single_run),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--data", type=Path, default=Path("../shared/data/measured"))
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not args.data.is_dir():
        parser.error(f"{args.data} is missing; docs/benchmarks.md names the data's sources")
    with Simulator(workers=args.workers) as simulator:
        print(f"Predictions are modelled, on vLLM {simulator.version}'s scheduler.")
        for part in args.parts or parts:
            parts[part](simulator, args.data, part)


if __name__ == "__main__":
    main()
