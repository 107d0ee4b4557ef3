"""Parsers for settings given as text. Each raises ValueError saying what it expects."""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal

Value = int | float | str
Parser = Callable[[str], Value]

TENANT = "tenant"  # The key in a request's `extra_args`.
UNNAMED_TENANTS = "*"  # The metrics' label for the tenants that have no weight of their own.
LONGEST_TENANT = 256  # Bytes.
_WEIGHT_RANGE = (1e-6, 1e6)  # Work is divided by a weight, and must stay finite.

# vLLM's own convention: 4k is 4000 and 4K is 4096.
_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_COUNT = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([kKmM]?)")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~][\w!#$%&'*+.^`|~-]*", re.ASCII)
_SWITCH_WORDS = {"1": 1, "true": 1, "yes": 1, "on": 1, "0": 0, "false": 0, "no": 0, "off": 0}


def clean(text: str) -> str:
    """Drop the line ending, spaces and quotes that an env file leaves around a value."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].strip()
    return text


def count(minimum: int, example: str, maximum: float = math.inf) -> Parser:
    """A parser for whole numbers, with or without a k, K, m or M suffix."""
    bounds = f"of {minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"

    def parse(text: str) -> int:
        if match := _COUNT.fullmatch(text):
            number = Decimal(match[1]) * _MULTIPLIERS[match[2]]
            if number == int(number) and minimum <= number <= maximum:
                return int(number)
        raise ValueError(f"a whole number {bounds}, such as {example}")

    return parse


def positive_number(example: str, maximum: float = math.inf) -> Parser:
    bounds = "above 0" if maximum == math.inf else f"above 0 and at most {maximum}"

    def parse(text: str) -> int | float:
        number = _number(text)
        if not (math.isfinite(number) and 0 < number <= maximum):
            raise ValueError(f"a number {bounds}, such as {example}")
        return int(number) if number.is_integer() else number

    return parse


def size_or_zero(example: str) -> Parser:
    positive = positive_number(f"{example}, or 0 for none")
    return lambda text: 0 if re.fullmatch(r"0+(\.0*)?", text) else positive(text)


def on_or_off(text: str) -> int:
    if text.lower() not in _SWITCH_WORDS:
        raise ValueError("1 or 0")
    return _SWITCH_WORDS[text.lower()]


def one_of(*choices: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return text.lower()

    return parse


def path(text: str) -> str:
    # RECORD_TRACE=1 means "on", not a folder of that name.
    if not text or text.startswith("-") or text.lower() in _SWITCH_WORDS:
        raise ValueError("a path")
    return text


def header_name(text: str) -> str:
    # TENANT_HEADER=1 means "on", not a header of that name.
    if not _HEADER_NAME.fullmatch(text) or text.lower() in _SWITCH_WORDS:
        raise ValueError("the name of an HTTP header, such as x-tenant-id")
    return text.lower()


def weights(text: str) -> str:
    return weights_text(weights_by_name(text))


def weights_text(by_name: Mapping[str, float]) -> str:
    return ",".join(f"{name}={weight:.12g}" for name, weight in by_name.items())


def weights_by_name(text: str) -> dict[str, float]:
    found: dict[str, float] = {}
    least, most = _WEIGHT_RANGE
    for pair in text.split(","):
        # A name in Base64 ends with equals signs.
        name, _, number = (part.strip() for part in pair.rpartition("="))
        if not name or not name.isprintable() or "=" in name.rstrip("="):
            raise ValueError("name=weight pairs with commas between them, such as a=3,b=1")
        if len(name.encode()) > LONGEST_TENANT:
            raise ValueError(f"weights whose names have at most {LONGEST_TENANT} bytes")
        if name == UNNAMED_TENANTS:
            raise ValueError(f"weights without the name {name}; a tenant that is not named has 1")
        if name in found:
            raise ValueError(f"weights that name {name} only once")
        found[name] = _number(number)
        if not least <= found[name] <= most:
            raise ValueError(f"weights from {least:f} to {most:.0f}, such as a=3,b=1")
    return found


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
