"""The vocabulary that rules are written in.

Rules are plain data so that `--check` can verify them without loading libcst.
A pattern is Python source in which `...` stands for any expression, any run of
statements or any run of arguments, and `_` for any assignment target. Layout, comments
and quoting do not count.
"""

from dataclasses import dataclass
from enum import Enum, auto

SCHEDULER = "v1/core/sched/scheduler.py"
SCHEDULER_CONFIG = "config/scheduler.py"
ENGINE_ARGS = "engine/arg_utils.py"
STATS = "v1/metrics/stats.py"
STAT_LOGGERS = "v1/metrics/loggers.py"
ENVS = "envs.py"
OLD_MODEL_RUNNER = "v1/worker/gpu_model_runner.py"
OLD_DRAFTER = "v1/worker/gpu/spec_decode/autoregressive/speculator.py"
# Later releases deleted these, and with them the faults that their rules mend.
RETIRED_FILES = frozenset({OLD_MODEL_RUNNER, OLD_DRAFTER})

# The feature that the patch cannot do without: the flags, both policies and the fixes they need.
CORE = "core"

SCHEDULE = "Scheduler.schedule"


class Action(Enum):
    IMPORT = auto()  # after the module's own imports; takes no scope or anchor
    WRAP = auto()  # the scope in a decorator, inside any that it has; takes no anchor
    APPEND = auto()  # to the scope itself; takes no anchor
    INSERT_BEFORE = auto()
    INSERT_AFTER = auto()
    # After the first, or last, statement of the anchor's body that assigns `name` at any depth.
    AFTER_FIRST_ASSIGNMENT = auto()
    AFTER_LAST_ASSIGNMENT = auto()
    REMOVE = auto()  # a field goes with its docstring
    REPLACE_DOCSTRING = auto()  # of the field that the anchor names
    ADD_ARGUMENTS = auto()  # to the call that the anchor assigns or returns
    REMOVE_ARGUMENT = auto()  # the keyword `name`, from that call
    ADD_ELEMENTS = auto()  # to the set that the anchor assigns
    ADD_CONDITION = auto()  # to the anchor's test, before what is there


@dataclass(frozen=True)
class Contains:
    """True when a statement or expression in `scope` matches `pattern`."""

    scope: str
    pattern: str


@dataclass(frozen=True)
class Edit:
    action: Action
    scope: str
    anchor: str = ""
    code: str = ""
    when: Contains | None = None
    unless: Contains | None = None
    # Without its anchor the edit has nothing to do.
    where_present: bool = False
    name: str = ""
    # For an edit after an assignment: what must still be to come in the anchor's body.
    ahead_of: str = ""


@dataclass(frozen=True)
class Rule:
    name: str
    # A feature's rules are applied together or not at all.
    feature: str
    file: str
    edits: tuple[Edit, ...]
    # What the inserted code relies on, beyond its anchors.
    needs: tuple[Contains, ...] = ()
    # The first release that has no use for the rule.
    fixed_in: str | None = None
    # Where the version does not settle it: any of these shows that the rule is of no use.
    upstream: tuple[Contains, ...] = ()


def add_import(statement: str) -> Edit:
    return Edit(Action.IMPORT, "", code=statement)


def wrap(function: str, decorator: str) -> Edit:
    return Edit(Action.WRAP, function, code=decorator)


IMPORT_HOOKS = add_import("from vllm._prefill.guard import hooks as prefill_hooks")
IMPORT_FRONT_END = add_import("from vllm._prefill.guard.api import front_end as prefill_front_end")
IMPORT_SETTINGS = add_import("from vllm._prefill.engine import settings as prefill_settings")
