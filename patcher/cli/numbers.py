"""Argument types for numbers within a range."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

from patcher.policy.values import count

_Number = TypeVar("_Number", int, float)


def _checked(
    convert: Callable[[str], _Number], allowed: Callable[[float], bool], expected: str
) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            value = convert(text)
            if math.isfinite(value) and allowed(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


positive_int = _checked(int, lambda value: value > 0, "a whole number above 0")
token_count = _checked(
    lambda text: int(count(1, "8K")(text)),
    lambda value: value > 0,
    "a whole number above 0, such as 4096 or 4K",
)
non_negative_int = _checked(int, lambda value: value >= 0, "a whole number, 0 or more")
positive_float = _checked(float, lambda value: value > 0, "a number above 0")
non_negative_float = _checked(float, lambda value: value >= 0, "a number, 0 or more")
share = _checked(
    lambda text: float(f"{text[:-1]}e-2" if text.endswith("%") else text),
    lambda value: 0 <= value <= 1,
    "a share, as 0.95 or 95%",
)
