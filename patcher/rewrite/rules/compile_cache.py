"""Keeps the new fields out of the compile cache's key, so that changing a knob compiles nothing.

https://github.com/vllm-project/vllm/blob/v0.34.0/vllm/config/scheduler.py
"""

from patcher.rewrite.edits import SCHEDULER_CONFIG, Action, Contains, Edit, Rule
from patcher.rewrite.rules.new_fields import NEW_FIELDS

RULE = Rule(
    name="compile-cache",
    feature="compile-cache",
    file=SCHEDULER_CONFIG,
    edits=(
        Edit(
            Action.ADD_ELEMENTS,
            "SchedulerConfig.compile_factors",
            "ignored_factors = {...}",
            "{" + ", ".join(f'"{field.name}"' for field in NEW_FIELDS) + "}",
        ),
    ),
    # Before 0.34.0 the key lists the fields that count, and so never holds a new one.
    upstream=(Contains("SchedulerConfig.compute_hash", "factors.append(...)"),),
)
