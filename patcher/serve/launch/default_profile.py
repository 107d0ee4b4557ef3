"""The profile that a deployment gets when its user names none."""

from collections.abc import Mapping

from patcher.policy.config import SLOTS_KNOBS
from patcher.policy.values import Value
from patcher.serve.knobs import profiles
from patcher.serve.knobs.environ import read_variable
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.settings import Settings, read_explicit
from patcher.serve.knobs.table import BY_NAME, POLICY, Knob

# Compose sets this and leaves PROFILE alone, so that `serve` can tell its choice from the user's.
VARIABLE = "PREFILL_DEFAULT_PROFILE"
COMPOSE_PROFILE = "adaptive"
SLOTS_PROFILE = "trace-round1"


def resolve_with_default(
    given: Mapping[str, object], environ: Mapping[str, str], live: Mapping[Knob, Value]
) -> Settings:
    """As `resolve`. `live` is what the live profile holds now."""
    default = read_variable(environ, VARIABLE)
    if not default or read_variable(environ, profiles.VARIABLE):
        return resolve(given, environ)
    deciding = (*(BY_NAME[name] for name in SLOTS_KNOBS), POLICY)
    explicit = read_explicit(deciding, given, environ).by_knob.values()
    causes = [str(s) for s in explicit if _asks_for_slots(s.knob, s.value)]
    causes += [f"{k.variable}={v} (live profile)" for k, v in live.items() if _asks_for_slots(k, v)]
    if not causes:
        return resolve(given, environ, default)
    settings = resolve(given, environ, SLOTS_PROFILE)
    settings.notes.insert(
        0,
        f"{profiles.VARIABLE} is unset, so {causes[0]} selects the profile {SLOTS_PROFILE} "
        f"instead of {default}",
    )
    return settings


def _asks_for_slots(knob: Knob, value: Value) -> bool:
    return knob.name in SLOTS_KNOBS or (knob, value) == (POLICY, "slots")
