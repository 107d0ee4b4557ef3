"""A fleet plan, for a terminal."""

from collections.abc import Mapping

from patcher.lab.report.simulation_text import format_knobs
from patcher.lab.report.text import MISSING, format_number, format_share, format_table, printable
from patcher.lab.results.plan import Option, Plan
from patcher.serve.knobs.vllm_flags import Flags, as_words

_FP8 = "fp8 KV, changes output"


def format_plan(plan: Plan) -> str:
    header, *rows = option_rows(plan)
    table = [format_table(header, rows, left=2), ""] if rows else []
    return "\n".join([*table, *map(printable, plan_lines(plan))])


def format_setting(knobs: Mapping[str, object], flags: Flags) -> str:
    return " ".join([format_knobs(knobs), *as_words(flags)])


def option_rows(plan: Plan) -> list[list[str]]:
    header = ["GPU", "Policy", "GPUs", "Cost/h", "Replicas x TP", "Routing", "Inside targets"]
    header += [f"If {plan.slowdown - 1:.0%} slower", "p99 TTFT, ms"]
    narrow = (_row(option, f"{option.policy}; {_FP8}") for option in plan.fp8_options)
    return [header, *(_row(option, option.policy) for option in plan.options), *narrow]


def plan_lines(plan: Plan) -> list[str]:
    lines = [
        f"{o.gpu} with {o.policy}: {format_setting(o.knobs, o.vllm_flags)}" for o in plan.options
    ]
    if plan.options:
        lines.append("TP is the tensor-parallel size: the GPUs that share one copy of the model.")
    if any(option.data_parallel_size > 1 for option in (*plan.options, *plan.fp8_options)):
        lines.append(
            "DP is the number of data-parallel ranks in a replica. They share the experts."
        )
    lines += [
        f"An fp8 KV cache needs only {o.gpus} x {o.gpu}, but changes the model's output. "
        "Check its quality, and pass --kv-cache-dtype fp8 to plan and save with it."
        for o in plan.fp8_options
    ]
    lines += [f"Ruled out {reason}." for reason in plan.ruled_out]
    if plan.interrupted:
        lines.append("The search was stopped, so these are the smallest fleets found so far.")
    if not plan.options:
        other = "other " if plan.fp8_options else ""
        return [*lines, f"No {other}fleet meets the targets. Loosen them, or raise --max-gpus."]
    best = plan.options[0]
    measure = "fewest GPUs" if best.cost_per_hour is None else "lowest cost"
    lines.append(
        f"The {measure} found for {format_share(plan.share)} of requests inside the targets, in "
        f"{plan.simulations} simulations: {best.gpus} x {best.gpu} with {best.policy}."
    )
    if (slower := best.inside_targets_if_slower) is not None and slower < plan.share:
        lines.append(
            f"It would not hold on a machine {plan.slowdown - 1:.0%} slower than modelled: "
            "run `vllm-prefill calibrate` on one real replica, or add a spare."
        )
    return lines


def _row(option: Option, policy: str) -> list[str]:
    ttft = option.summary["all"]["ttft_ms"]
    ranks = f", DP {option.data_parallel_size}" if option.data_parallel_size > 1 else ""
    return [
        option.gpu,
        policy,
        str(option.gpus),
        format_number(option.cost_per_hour),
        f"{option.replicas} x {option.tensor_parallel_size}{ranks}",
        option.routing or MISSING,
        format_share(option.summary["inside_targets"]),
        format_share(option.inside_targets_if_slower),
        format_number(ttft["p99"] if ttft else None),
    ]
