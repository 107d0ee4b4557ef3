"""Which settings `simulate` puts side by side."""

import shlex
from collections.abc import Iterable

from patcher.errors import UserError
from patcher.serve.knobs import profiles
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import BUDGET, KNOBS, KV_OFFLOAD, SEQUENCES

STOCK = "stock"
STOCK_ALIKE = "stock, same budget"


def settings_to_compare(given: Settings, others: Iterable[str]) -> dict[str, Settings]:
    """Stock always comes first. With nothing else asked for, the shipped profiles follow."""
    others = list(others)
    compared = {STOCK: Settings()}
    if given.by_knob:
        # Otherwise a policy would be credited with what a smaller budget or a tier does by itself.
        vllms_own = (BUDGET, SEQUENCES, KV_OFFLOAD)
        batching = {knob.name: given.value(knob) for knob in vllms_own if given.get(knob)}
        if given.policy != STOCK and batching:
            compared[STOCK_ALIKE] = resolve(batching, {})
        changed = any(setting.explicit for setting in given.by_knob.values())
        compared["yours" if changed or not given.profile else given.profile] = given
    elif not others and not given.profile:
        others = list(profiles.shipped_profiles())
    return compared | {text: parse_setting(text) for text in others}


def parse_setting(text: str) -> Settings:
    """A profile, variables, or both: `mixed MAX_NUM_SEQS=32`."""
    known = [profiles.VARIABLE, *(knob.variable for knob in KNOBS)]
    variables = {}
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"cannot read the setting {text!r}: {error}") from None
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            name, value = profiles.VARIABLE, word
        if name not in known:
            raise UserError(f"{name} in {text!r} is not a knob; use {', '.join(known)}")
        variables[name] = value
    return resolve({}, variables)
