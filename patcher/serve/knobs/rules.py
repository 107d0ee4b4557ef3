"""Lets a profile's values yield to the user's, and refuses the conflicts that remain."""

from patcher.errors import UserError
from patcher.policy.compatibility import conflict
from patcher.policy.config import SLOTS_KNOBS
from patcher.policy.knobs import Knob
from patcher.serve.knobs.settings import Setting, Settings
from patcher.serve.knobs.table import (
    BUDGET,
    BY_NAME,
    KV_OFFLOAD,
    LONG_SLOTS,
    LONG_THRESHOLD,
    NEED_ADAPTIVE,
    POLICY,
    SEQUENCES,
    SLOTS,
    TARGET_ITL,
)


def reconcile(settings: Settings) -> None:
    _choose_one_policy(settings)
    _name_the_policy(settings)
    _fit_long_slots(settings)
    _fit_sequences(settings)
    _refuse_conflicts(settings)
    # vLLM takes a size of 0 for a tier that is on, and fails.
    if settings.value(KV_OFFLOAD) == 0:
        del settings.by_knob[KV_OFFLOAD]


def _choose_one_policy(settings: Settings) -> None:
    for_slots = [s for name in SLOTS_KNOBS if (s := settings.get(BY_NAME[name]))]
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


def _refuse_conflicts(settings: Settings) -> None:
    def as_set(knob: Knob) -> str:
        return str(settings.get(BY_NAME[knob.name]))

    if complaint := conflict(settings.values(), as_set, lambda knob: knob.name.upper()):
        raise UserError(complaint)


def _fit_long_slots(settings: Settings) -> None:
    slots, long_slots = settings.get(SLOTS), settings.get(LONG_SLOTS)
    if slots and long_slots:
        _keep_at_most(settings, long_slots, slots)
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
