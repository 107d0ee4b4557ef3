"""The policy's series on vLLM's /metrics.

Plain data crosses from the scheduler's process to the API server's, which owns the registry.
A report's key is a series' name and then its label values, joined by slashes. Only the last may
hold one itself, and none is ever a client's text.
"""

import math
from typing import NamedTuple

from .config import POLICIES
from .step.reasons import Growth, Reason

PREFIX = "vllm:prefill_policy_"
PROMPT_LENGTHS = (512, 2048, 8192, 32768, math.inf)
_CLASSES = ("default", "flex")
# Each cause of a fallback, and what the log says of it.
FALLBACKS = {
    "policy": "the policy failed, so vLLM's own scheduling takes over",
    "stall": "the policy left prompts waiting that vLLM could start, so its own scheduling takes over",  # noqa: E501
    "recorder": "the recorder failed, and is switched off",
    "metrics": "the policy's metrics failed, and are switched off",
    "timing": "timing requests failed, so the policy's metrics and the recorder are switched off",
    "live_profile": "a live profile could not be applied, and is ignored until it changes",
    "trial": "the trial failed, and is ended",
    "front_end": "reading a request's targets failed, so it is served without them",
}


class Series(NamedTuple):
    help: str
    # Each label, and the values with which a counter starts at zero.
    labels: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 - never changed


_OF_A_POLICY = {
    "slots_in_use": Series("Requests that the last step left part-way through their prompt."),
    "long_slots_in_use": Series("How many of those are long (slots policy)."),
    "backlog_seconds": Series("Seconds of prefill work that are queued, leaving out flex work."),
    "held_requests": Series("Cold prompts that are held back for cached sessions."),
}
GAUGES = _OF_A_POLICY | {
    "trial_progress": Series("The share of the last trial's minutes that are done."),
    "trial_block_seconds": Series("The length of the trial's blocks, 0 unless arms alternate."),
    "active": Series("1 for the policy in force.", {"policy": ()}),
    "setting": Series("The knobs in force, 0 if unset.", {"name": ()}),
}
# prometheus_client appends _total.
COUNTERS = {
    "passed_over": Series(
        "Requests that got no tokens, summed over steps, by the limit that held them.",
        {"reason": tuple(Reason)},
    ),
    "timed_steps": Series("Steps that the adaptive policy has timed."),
    "predicted_step_seconds": Series("Predicted time of the timed steps."),
    "actual_step_seconds": Series("Actual time of the timed steps."),
    "step_error_seconds": Series("Absolute prediction error of the timed steps."),
    "steps_over_target": Series("Timed steps that kept a decode over a tenth beyond its target."),
    "grown_steps": Series(
        "Steps that were planned to take longer than the target.", {"reason": tuple(Growth)}
    ),
    "targets": Series(
        "Requests that met or missed a latency target.",
        {"class": _CLASSES, "target": ("ttft", "itl"), "outcome": ("met", "missed")},
    ),
    "refusals": Series("Requests refused for overload.", {"class": _CLASSES}),
    "too_long": Series("Requests refused as too long for their target.", {"class": _CLASSES}),
    "live_changes": Series("Changes of the live profile.", {"outcome": ("applied", "rejected")}),
    "fallbacks": Series(
        "Times that a part failed and was switched off.", {"cause": tuple(FALLBACKS)}
    ),
    "tenant_work_seconds": Series(
        "Modelled work done for each tenant in the weights, and under * for the rest.",
        {"tenant": ()},
    ),
    "tenant_targets": Series(
        "Requests that met or missed a latency target, by tenant.",
        {"target": (), "outcome": (), "tenant": ()},
    ),
    "tenant_refusals": Series("Requests refused for overload, by tenant.", {"tenant": ()}),
    "lost_trace_records": Series("Records that the recorder could not write."),
}
HISTOGRAMS = {
    "ttft_seconds": Series(
        "From reaching the scheduler to the first token.", {"prompt_tokens_up_to": ()}
    ),
}

AT_REST = dict.fromkeys(_OF_A_POLICY, 0.0)
UNDER_STOCK = {f"active/{name}": float(name == "stock") for name in POLICIES}
