"""Field names and whole numbers, as people and spreadsheets write them."""

import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from patcher.lab.workload.limits import MAX_TOKENS

# "1,234", "1 234" or "1'234", and "374.0" or "374,00". "1.234" could be a fraction: refused.
_WHOLE = re.compile(r"([+-]?(?:\d{1,3}(?:[,'\u2019\s]\d{3})+|\d+))(?:[.,]0{1,2}|\.0{4,})?")
_DOTTED = re.compile(r"([+-]?\d{1,3}(?:\.\d{3})+)(?:,0+)?")
_SCIENTIFIC = re.compile(r"\d+(?:\.\d+)?[eE]\+?\d{1,2}")
_TRUE = frozenset(("true", "t", "yes", "1", "1.0"))
# How Python, SQL and pandas write a missing value into a table.
MISSING = frozenset(("", "None", "null", "NULL", "nan", "NaN", "\\N"))
_FALSE = frozenset(("false", "f", "no", "0", "0.0", *map(str.lower, MISSING)))


class RowError(Exception):
    """A bad row. The loader adds the file and, unless one is given, the line being read."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def show(value: object) -> str:
    """A value for a message: short, with control characters escaped."""
    return "nothing" if value is None or value == "" else _SHORT.repr(value)


_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = 60, 2


@lru_cache(maxsize=1024)
def field_name(text: str) -> str:
    """`Request tokens`, `requestTokens` and ` REQUEST_TOKENS ` all give `request_tokens`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return "_".join(re.findall(r"[^\W_]+", words))


def without_thousands_points(text: str) -> str:
    """For files from locales with a decimal comma, where "1.234" cannot be a fraction."""
    return text.replace(".", "") if _DOTTED.fullmatch(text.strip()) else text


def integer(value: object, field: str) -> int:
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and len(value) < 100:
        if value.isdecimal():
            return int(value)
        text = value.strip().removeprefix("'")
        if _SCIENTIFIC.fullmatch(text):
            return integer(float(text), field)
        if match := _WHOLE.fullmatch(text):
            return int(re.sub(r"[^\d-]", "", match[1]))
        if _DOTTED.fullmatch(text):
            raise RowError(
                f"{field}: {show(value)} may be a fraction or have a thousands separator; "
                "write whole numbers in plain digits"
            )
    raise RowError(f"{field}: expected a whole number, found {show(value)}")


def token_count(value: object, field: str, minimum: int = 1) -> int:
    count = integer(value, field)
    if count < minimum:
        raise RowError(f"{field}: expected at least {minimum}, found {show(count)}")
    if count > MAX_TOKENS:
        raise RowError(f"{field}: {show(count)} is over the limit of {MAX_TOKENS:,} tokens")
    return count


def flag(row: Mapping[str, object], field: str) -> bool:
    """A database or a spreadsheet writes these as text or numbers."""
    word = str(row.get(field)).strip().lower()
    if word not in _TRUE | _FALSE:
        raise RowError(f"{field}: expected true or false, found {show(row[field])}")
    return word in _TRUE


def duration(row: Mapping[str, object], field: str, default: float = 0.0) -> float:
    value = row.get(field)
    if value is None or value == "":
        return default
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if 0 <= float(value) < 1e10:
                return float(value)
    raise RowError(f"{field}: expected a number, 0 or more, found {show(value)}")
