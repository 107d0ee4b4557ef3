"""Which knobs go together. `serve`, vLLM's start-up and a live change all ask this one table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .config import SLOTS_KNOBS, policy_of
from .knobs import KNOBS, Knob, off_values

_BY_NAME = {knob.name: knob for knob in KNOBS}
_POLICY, _SLOTS = "prefill_policy", "max_num_partial_prefills"

Values = Mapping[str, Any]


class _Rule(NamedTuple):
    """Applies when `knob` is set. `complaint` may name `other`, and give the knob's `value`."""

    knob: str
    other: str
    is_kept: Callable[[Values], object]
    complaint: str


def _needs(knob: str, other: str, complaint: str) -> _Rule:
    return _Rule(knob, other, lambda values: values.get(other), complaint)


def _is_adaptive(values: Values) -> bool:
    return policy_of(values) == "adaptive"


_FOR_ADAPTIVE = (
    "needs the adaptive policy; set {other} to adaptive, with no knob of the slots policy"
)
_FOR_SLOTS = "is for the slots policy, and {other} is adaptive; unset one of them"
_RULES = (
    *(_Rule(name, _POLICY, _is_adaptive, _FOR_ADAPTIVE) for name in off_values("adaptive")),
    *(_Rule(name, _POLICY, lambda v: not _is_adaptive(v), _FOR_SLOTS) for name in SLOTS_KNOBS),
    _Rule(
        "max_long_partial_prefills",
        _SLOTS,
        lambda values: values["max_long_partial_prefills"] <= values.get(_SLOTS, 1),
        "cannot exceed {other}, which is 1 when unset; set {other} to {value} or more",
    ),
    _needs(
        "shed_late",
        "target_ttft_ms",
        "needs a target to judge by; set {other} to a value such as 2000",
    ),
    _needs(
        "tenant_weights",
        "tenant_header",
        "needs a header that names the tenants; set {other} to a value such as x-tenant-id",
    ),
)


def conflict(values: Values, as_set: Callable[[Knob], str], name: Callable[[Knob], str]) -> str:
    """The first broken rule, or "". The callables say a knob that is set, and one to set."""
    for rule in _RULES:
        knob, value = _BY_NAME[rule.knob], values.get(rule.knob)
        if value and value != knob.off and not rule.is_kept(values):
            complaint = rule.complaint.format(other=name(_BY_NAME[rule.other]), value=value)
            return f"{as_set(knob)} {complaint}"
    return ""
