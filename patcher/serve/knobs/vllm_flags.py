"""vLLM's own flags that a saved answer needs. They have no variable, so they go in EXTRA_ARGS."""

import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from patcher.errors import UserError

VARIABLE = "EXTRA_ARGS"
# By their names in `EngineArgs`. True is a flag without a value, and None one that must not be set;
# its name may hold a *.
Flags = Mapping[str, object]


class Switch(NamedTuple):
    """A way in which stock can schedule otherwise."""

    since: str
    flags: tuple[tuple[str, object], ...]


FAIR_THRESHOLD = Switch("0.31", (("long_prefill_token_threshold_adaptive", True),))
CACHE_WINDOW = Switch(
    "0.34", (("cache_aware_admission_window", 64), ("cache_aware_admission_threshold", 0))
)
PREFILL_HOLD = Switch("0.36", (("enable_prefill_hold", True),))
SWITCHES = (FAIR_THRESHOLD, CACHE_WINDOW, PREFILL_HOLD)
NO_SWITCH: Flags = {name: None for switch in SWITCHES for name, _ in switch.flags}

_WITHOUT_VALUE = re.compile(r"(enable|no)_\w+|\w+_adaptive")
# What no .env file, shell or manifest needs to quote.
_PLAIN_WORD = re.compile(r"[\w.,\[\]+-]+", re.ASCII)
_ENTRY = re.compile(
    rf"""(?P<start>^\ufeff?[ \t]*(?:export[ \t]+)?{VARIABLE}[ \t]*[=:][ \t]*(?P<quote>["']?+))"""
    r"(?P<value>(?s:.*?))(?=(?<!\\)(?P=quote)[ \t]*(?:[ \t]#.*)?\r?$)",
    re.MULTILINE,
)


def as_words(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        if value is not None:
            flag, dot, key = name.partition(".")
            words.append(f"--{flag.replace('_', '-')}{dot}{key}")
            words += [] if value is True else [str(value)]
    if odd := [word for word in words if not _PLAIN_WORD.fullmatch(word)]:
        raise UserError(f"{odd[0]!r} cannot be saved among vLLM's arguments")
    return words


def switches_in(extra_args: str) -> Flags:
    """vLLM converts the values."""
    text = " ".join(shlex.split(extra_args))
    found = {name: [*_use_of(name).finditer(text)] for name in NO_SWITCH}
    return {name: uses[-1]["value"] or True for name, uses in found.items() if uses}


def with_flags(env_text: str, flags: Flags) -> str:
    """Edits the variable as written, so that its other words, quotes and ${...} stay."""
    words = as_words(flags)
    if not (entries := [*_ENTRY.finditer(env_text)]):
        newline = "\r\n" if "\r\n" in env_text else "\n"
        gap = "" if env_text.endswith("\n") else newline
        return f"{env_text}{gap}{VARIABLE}={' '.join(words)}{newline}" if words else env_text
    entry = entries[-1]
    value = entry["value"]
    for name in flags:
        value = _use_of(name).sub("", value)
    value = " ".join([value, *words]).lstrip(" ")
    return env_text[: entry.start("value")] + value + env_text[entry.end("value") :]


def _use_of(name: str) -> re.Pattern[str]:
    flag = re.escape(name).replace("_", "[-_]").replace(r"\*", r"\S*?")
    value = "(?P<value>)" if _WITHOUT_VALUE.fullmatch(name) else r"(?:=|\s+)(?P<value>\S+)"
    return re.compile(rf"(?:^|\s+)--{flag}{value}(?!\S)")
