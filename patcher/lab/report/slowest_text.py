"""What a recording measured of its slowest requests."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from patcher.lab.report.text import format_table
from patcher.policy.recorder.layout import split_text

Measured = Mapping[str, Any]

# Simulated and measured times agree if they are within this factor, or this many seconds.
_SAME, _SAME_S = 1.25, 0.05


def format_slowest(requests: Sequence[Measured]) -> str:
    rows = [
        [
            each["request"],
            f"{datetime.fromtimestamp(each['arrival'], UTC):%Y-%m-%d %H:%M:%S}",
            each["policy"],
            split_text(each["spent_s"]),
            f"{each['prompt_tokens']:,}",
            f"{each['waited_s']:.2f}" + ("" if each["answered"] else ", no token"),
        ]
        for each in requests
    ]
    header = ["Request", "Arrived, UTC", "Policy", "Where the time went", "Prompt", "TTFT, s"]
    return format_table(header, rows, left=4)


def as_measured(request: Measured) -> list[str]:
    what = "had its first token" if request["answered"] else "ended without a token"
    split = split_text(request["spent_s"])
    line = f"As measured, {request['request']} {what} after {request['waited_s']:.2f} s"
    arm = [f"It arrived during a trial, in the {request['policy']} arm."]
    return [f"{line}{split and ': '}{split}.", *arm * request["in_trial"]]


def disagreement(request: Measured, simulated_s: float | None) -> list[str]:
    if not request["answered"] or simulated_s is None:
        return []
    less, more = sorted((request["waited_s"], simulated_s))
    if more <= max(_SAME * less, less + _SAME_S):
        return []
    return [
        f"The simulated steps do not match: they give its first token after {simulated_s:.2f} s. "
        "Trust the measured time, and read the steps only as an illustration."
    ]
