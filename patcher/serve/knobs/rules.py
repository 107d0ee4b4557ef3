"""Rules between knobs. A profile's value yields to the user's; two of a kind conflict."""

from patcher.errors import UserError
from patcher.serve.knobs.settings import Setting, Settings
from patcher.serve.knobs.table import (
    BUDGET,
    KV_OFFLOAD,
    LONG_SLOTS,
    LONG_THRESHOLD,
    NEED_ADAPTIVE,
    POLICY,
    SEQUENCES,
    SHED_LATE,
    SLOTS,
    TARGET_ITL,
    TARGET_TTFT,
    TENANT_HEADER,
    TENANT_WEIGHTS,
)


def reconcile(settings: Settings) -> None:
    _choose_one_policy(settings)
    _name_the_policy(settings)
    _check_adaptive_features(settings)
    _fit_long_slots(settings)
    _fit_sequences(settings)
    # vLLM takes a size of 0 for a tier that is on, and fails.
    if settings.value(KV_OFFLOAD) == 0:
        del settings.by_knob[KV_OFFLOAD]


def _choose_one_policy(settings: Settings) -> None:
    for_slots = [s for knob in (SLOTS, LONG_SLOTS, LONG_THRESHOLD) if (s := settings.get(knob))]
    # A threshold of 0 is vLLM's default, and asks for nothing.
    for_slots = [setting for setting in for_slots if setting.value]
    for_adaptive = [target] if (target := settings.get(TARGET_ITL)) else []
    if policy := settings.get(POLICY):
        (for_adaptive if policy.value == "adaptive" else for_slots).append(policy)
    if not (for_slots and for_adaptive):
        return
    slots, adaptive = (max(side, key=lambda s: s.explicit) for side in (for_slots, for_adaptive))
    if slots.explicit == adaptive.explicit:
        raise UserError(
            f"{adaptive} is for the adaptive policy and {slots} is for the slots policy; "
            "unset one of them"
        )
    cause, losers = (slots, for_adaptive) if slots.explicit else (adaptive, for_slots)
    if slots.explicit:
        losers += [s for s in _adaptive_features(settings) if not s.explicit]
        settings.warnings.append(
            f"{slots} turns off the adaptive policy of the profile {settings.profile}; "
            "unset it to keep that policy"
        )
    for setting in losers:
        settings.drop(setting, cause)


def _name_the_policy(settings: Settings) -> None:
    """vLLM's own flags imply nothing."""
    if target := settings.get(TARGET_ITL):
        settings.by_knob.setdefault(POLICY, Setting(POLICY, settings.policy, target.source))


def _adaptive_features(settings: Settings) -> list[Setting]:
    return [s for knob in NEED_ADAPTIVE if (s := settings.get(knob)) and s.value]


def _check_adaptive_features(settings: Settings) -> None:
    if settings.policy != "adaptive" and (features := _adaptive_features(settings)):
        raise UserError(
            f"{features[0]} needs the adaptive policy, and the policy is {settings.policy}; set "
            f"PROFILE=adaptive or {POLICY.variable}=adaptive, with no knob of the slots policy"
        )
    if settings.value(SHED_LATE) and not settings.get(TARGET_TTFT):
        raise UserError(
            f"{settings.get(SHED_LATE)} needs a target to judge by; set {TARGET_TTFT.variable} "
            "to the time to first token to aim for, such as 2000"
        )
    if settings.get(TENANT_WEIGHTS) and not settings.get(TENANT_HEADER):
        raise UserError(
            f"{settings.get(TENANT_WEIGHTS)} needs a way to tell the tenants apart; set "
            f"{TENANT_HEADER.variable} to the header that names them, such as x-tenant-id"
        )


def _fit_long_slots(settings: Settings) -> None:
    slots, long_slots = settings.get(SLOTS), settings.get(LONG_SLOTS)
    if slots and long_slots:
        _keep_at_most(settings, long_slots, slots)
    elif long_slots and long_slots.value != 1:
        raise UserError(
            f"{long_slots} is above {SLOTS.variable}, which is 1 when unset; "
            f"set {SLOTS.variable} to {long_slots.value} or more"
        )
    # With one slot, T regains its stock meaning and would cap every chunk.
    threshold = settings.get(LONG_THRESHOLD)
    if slots and slots.explicit and slots.value == 1 and threshold and not threshold.explicit:
        settings.adjust(threshold, 0, slots)


def _fit_sequences(settings: Settings) -> None:
    sequences, budget = settings.get(SEQUENCES), settings.get(BUDGET)
    if sequences and budget:
        _keep_at_most(settings, sequences, budget)


def _keep_at_most(settings: Settings, inner: Setting, outer: Setting) -> None:
    if int(inner.value) <= int(outer.value):
        return
    if inner.explicit == outer.explicit:
        raise UserError(
            f"{inner} is above {outer}; set {inner.knob.variable} to {outer.value} or less, "
            f"or {outer.knob.variable} to {inner.value} or more"
        )
    cause, loser = (inner, outer) if inner.explicit else (outer, inner)
    settings.adjust(loser, cause.value, cause)
