"""A trace's column of arrival times."""

import re
from array import array

from patcher.workload.readers.dates import Readings, read_date
from patcher.workload.readers.fields import RowError, show

_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"\d{1,3}(?:[,'\s]\d{3})+(?:\.\d+)?")
_DECIMAL_COMMA = re.compile(r"(?:\d+|\d{1,3}(?:[.\s]\d{3})+),\d+")
_EITHER = re.compile(r"[1-9]\d{0,2},\d{3}")
# Today's Unix time is near 1e9 s, so a far larger number shows its own unit: (above, µs each).
_UNIX_UNITS = ((1e17, 1e-3), (1e14, 1.0), (1e11, 1e3))


class TimeColumn:
    """Numbers or dates, in whole microseconds. The whole column settles day against month."""

    def __init__(self, field: str, unit_s: float) -> None:
        self._field = field
        self._unit_us = unit_s * 1e6
        self._day_first: array[int] | None = array("q")
        self._month_first: array[int] | None = array("q")
        self._ambiguous: tuple[object, int] | None = None
        self.kind: str | None = None

    def add(self, value: object, line: int) -> None:
        kind, (day_first, month_first) = self._read(value)
        if kind != self.kind:
            if self.kind:
                raise RowError(
                    f"{self._field}: found {show(value)}, but earlier rows have {self.kind}"
                )
            self.kind = kind
        if day_first != month_first and not self._ambiguous:
            self._ambiguous = value, line
        self._day_first = _appended(self._day_first, day_first)
        self._month_first = _appended(self._month_first, month_first)
        if self._day_first is None and self._month_first is None:
            raise RowError(
                f"{self._field}: expected a number or a date and time like 2024-01-31 18:15:46.68, "
                f"with day and month in the same order on every row; found {show(value)}"
            )

    def microseconds(self) -> "array[int]":
        if self._ambiguous and self._day_first and self._month_first:
            # If every row falls on one day, it does not matter which.
            shifts = {a - b for a, b in zip(self._day_first, self._month_first, strict=True)}
            if len(shifts) > 1:
                value, line = self._ambiguous
                raise RowError(
                    f"{self._field}: {show(value)} could have the day or the month first, and "
                    "no row settles it; write dates like 2024-01-31",
                    line,
                )
        return self._day_first or self._month_first or array("q")

    def _read(self, value: object) -> tuple[str, Readings]:
        if isinstance(value, str) and len(value) < 100:
            text = value.strip().removeprefix("'")
            if ":" in text or (number := self._number(text)) is None:
                return self._checked("dates", read_date(text))
            value = number
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 4e18:
            unit_us = self._unit_us
            if abs(value) > _UNIX_UNITS[-1][0]:
                unit_us = next(unit for above, unit in _UNIX_UNITS if abs(value) > above)
            microseconds = round(value * unit_us)
            return "numbers", (microseconds, microseconds)
        return self._checked("dates", (None, None))

    def _checked(self, kind: str, readings: Readings) -> tuple[str, Readings]:
        # An unreadable value should be reported as that, not as a change of kind.
        return (self.kind or kind if readings == (None, None) else kind), readings

    def _number(self, text: str) -> float | None:
        if _NUMBER.fullmatch(text):
            return float(text)
        if _EITHER.fullmatch(text):
            raise RowError(
                f"{self._field}: the comma in {show(text)} may mark decimals or thousands; "
                "write times with a decimal point and no separators"
            )
        if _DECIMAL_COMMA.fullmatch(text):
            return float(re.sub(r"[.\s]", "", text).replace(",", "."))
        return float(re.sub(r"[,'\s]", "", text)) if _GROUPED.fullmatch(text) else None


def _appended(column: "array[int] | None", value: int | None) -> "array[int] | None":
    if column is None or value is None:
        return None
    column.append(value)
    return column
