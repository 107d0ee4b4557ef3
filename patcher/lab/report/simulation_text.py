"""Text for `simulate` and `explain`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from patcher.lab.report.text import printable
from patcher.policy.step.reasons import Reason

_NAMES_SHOWN = 6
_REASONS: dict[str | None, str] = {
    Reason.BUDGET: "the token budget is used up",
    Reason.TARGET: "the step's time is used up",
    Reason.SLOTS: "MAX_NUM_PARTIAL_PREFILLS prompts are already part-way through",
    Reason.LONG_SLOTS: "MAX_LONG_PARTIAL_PREFILLS long prompts are already part-way through",
    Reason.SEQUENCES: "MAX_NUM_SEQS requests are already running",
    Reason.KV_ROOM: "no KV room for the next prompt in line",
    Reason.ALIGNMENT: "its next whole block or image does not fit in the step",
    Reason.SHARED_PREFIX: "another request is computing a shared prefix",
    Reason.LORA: "--max-loras other adapters are in use",
    Reason.COLD_WAIT: "held back, so that cached sessions keep their room",
    Reason.FLEX: "flex work, for which the others leave no time or room",
    Reason.NOT_READY: "it waits for a grammar, remote KV or more input",
    Reason.DECLINED: "vLLM dropped the planned chunk, as when the encoder cache is full",
    None: "stock vLLM gives no reason",
}


def modelled_notice(version: str, cost_model: str) -> str:
    return printable(
        f"Times are modelled: vLLM {version}'s own scheduler, on the cost model {cost_model}."
    )


def format_knobs(knobs: Mapping[str, object]) -> str:
    shown = (
        f"{name.upper()}={v:.10g}" if isinstance(v, float) else f"{name.upper()}={v}"
        for name, v in knobs.items()
    )
    return " ".join(shown) or "vLLM's defaults"


def format_steps(steps: Sequence[Mapping[str, Any]], budget: int) -> str:
    """`steps` are as in the JSON of `explain`."""
    if not steps:
        return "No prompt is computed or waiting from that time on."
    lines = (printable(line) for step in steps for line in _step_lines(step, budget))
    return "\n".join(["Under each step: tokens, and the id of the request that got them.", *lines])


def _step_lines(step: Mapping[str, Any], budget: int) -> Iterator[str]:
    used = step["decodes"] + sum(chunk["tokens"] for chunk in step["chunks"])
    yield (
        f"step {step['number']} at {step['scheduled_s']:.3f} s: {used:,} of {budget:,} tokens, "
        f"{step['duration_s'] * 1000:.1f} ms"
    )
    if step["decodes"]:
        yield f"  {step['decodes']:>7,}  decodes"
    for chunk in step["chunks"]:
        done, length = chunk["context"] + chunk["tokens"], chunk["prompt_tokens"]
        state = "ends its prompt" if done >= length else f"reaches {done:,} of {length:,}"
        yield f"  {chunk['tokens']:>7,}  {chunk['request']} {state}"
    by_reason = defaultdict(list)
    for name, reason in step["passed_over"].items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        yield f"  {0:>7}  {', '.join(names[:_NAMES_SHOWN])}{more}: {_REASONS[reason]}"
