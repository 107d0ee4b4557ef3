"""Makes `vllm serve` and EngineArgs take the policy's flags.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/engine/arg_utils.py
"""

from patcher.rewrite.edits import (
    CORE,
    ENGINE_ARGS,
    IMPORT_SETTINGS,
    Action,
    Contains,
    Edit,
    Rule,
    add_import,
)
from patcher.rewrite.rules.new_fields import NEW_FIELDS, SLOT_FIELDS

CLASS = "EngineArgs"
ADD_CLI_ARGS = "EngineArgs.add_cli_args"
CREATE_CONFIG = "EngineArgs.create_engine_config"
CHECK_SUPPORTED = "EngineArgs._check_feature_supported"
BUILD_SCHEDULER_CONFIG = "_ = SchedulerConfig(...)"
TYPES = {field.name: field.type for field in NEW_FIELDS if field.has_flag}


def _add_argument(name: str, options: str) -> str:
    return f'scheduler_group.add_argument("--{name.replace("_", "-")}", {options})'


def _remove_vllms_own(name: str) -> tuple[Edit, ...]:
    return (
        Edit(Action.REMOVE, CLASS, f"{name}: ... = ...", where_present=True),
        Edit(Action.REMOVE, ADD_CLI_ARGS, _add_argument(name, "..."), where_present=True),
        Edit(
            Action.REMOVE_ARGUMENT,
            CREATE_CONFIG,
            BUILD_SCHEDULER_CONFIG,
            name=name,
            where_present=True,
        ),
    )


FIELDS = "\n".join(f"{name}: {kind} = SchedulerConfig.{name}" for name, kind in TYPES.items())
FLAGS = "\n".join(_add_argument(name, f'**scheduler_kwargs["{name}"]') for name in TYPES)
ARGUMENTS = ", ".join(f"{name}=self.{name}" for name in TYPES)

RULE = Rule(
    name="engine-flags",
    feature=CORE,
    file=ENGINE_ARGS,
    edits=(
        add_import("from typing import Literal"),
        IMPORT_SETTINGS,
        *(edit for field in SLOT_FIELDS for edit in _remove_vllms_own(field.name)),
        Edit(
            Action.REMOVE,
            CHECK_SUPPORTED,
            """
            if ...:
                _raise_unsupported_error(feature_name="Concurrent Partial Prefill")
            """,
            when=Contains(CHECK_SUPPORTED, "self.max_num_partial_prefills"),
        ),
        Edit(Action.APPEND, CLASS, code=FIELDS),
        Edit(Action.INSERT_AFTER, ADD_CLI_ARGS, "scheduler_group = ...", FLAGS),
        Edit(Action.ADD_ARGUMENTS, CREATE_CONFIG, BUILD_SCHEDULER_CONFIG, f"call({ARGUMENTS})"),
        Edit(
            Action.INSERT_BEFORE,
            CREATE_CONFIG,
            BUILD_SCHEDULER_CONFIG,
            "prefill_settings.yield_to_model(self, model_config)",
        ),
        Edit(
            Action.INSERT_BEFORE,
            CREATE_CONFIG,
            "return config",
            "prefill_settings.check_at_start(config)",
        ),
    ),
    needs=(
        Contains(ADD_CLI_ARGS, "scheduler_kwargs = get_kwargs(SchedulerConfig)"),
        Contains(CREATE_CONFIG, "model_config = ..."),
        Contains("EngineArgs._get_min_mm_batched_tokens", "model_config"),
    ),
)
