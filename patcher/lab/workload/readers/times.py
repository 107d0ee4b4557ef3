"""A trace's column of arrival times."""

import re
from array import array

from patcher.lab.workload.readers.dates import NO_READINGS, ORDERS, Readings, read_date
from patcher.lab.workload.readers.fields import RowError, field_name, show

_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"\d{1,3}(?:[,'\s]\d{3})+(?:\.\d+)?")
_DECIMAL_COMMA = re.compile(r"(?:\d+|\d{1,3}(?:[.\s]\d{3})+),\d+")
_EITHER = re.compile(r"[1-9]\d{0,2},\d{3}")
UNITS_US = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# Today's Unix time is near 1e9 s, so a far larger number shows its own unit.
_UNIX_UNITS = ((1e17, "ns"), (1e14, "us"), (1e11, "ms"))
_UNIX_SECONDS = (1.5e9, 2.5e9)
_SPREADSHEET_DAYS = (40_000, 60_000)  # 2009 to 2064.
_ALMOST_A_YEAR_US = 360 * 86_400 * 10**6


class TimeColumn:
    """Numbers or dates, in whole microseconds. The whole column settles the order of a date."""

    def __init__(self, field: str, unit: str, certain: bool = True, given: str | None = None):
        """Numbers are in the `given` unit, else in one that the field's name ends in, or `unit`."""
        named = field_name(field).rpartition("_")[2].replace("nano", "ns")
        self._field, self._given = field, given
        self._unit = given or (named if named in UNITS_US else unit)
        self._certain = certain or named in UNITS_US or given is not None
        self._times = array("q")
        # From the first date whose order is in doubt: the times in each order still possible.
        self._columns: dict[int, array[int]] = {}
        self._ambiguous: tuple[object, int] | None = None
        self.kind: str | None = None
        self.note: str | None = None

    def add(self, value: object, line: int) -> None:
        kind, readings = self._read(value)
        if kind != self.kind and readings != NO_READINGS:
            if self.kind:
                raise RowError(
                    f"{self._field}: found {show(value)}, but earlier rows have {self.kind}"
                )
            self.kind = kind
        if isinstance(readings, int):
            for column in self._columns.values() or (self._times,):
                column.append(readings)
            return
        self._columns = self._columns or {n: array("q", self._times) for n in range(len(ORDERS))}
        for order, column in list(self._columns.items()):
            if (reading := readings[order]) is None:
                del self._columns[order]
            else:
                column.append(reading)
        if not self._columns:
            raise RowError(
                f"{self._field}: expected a number or a date and time like 2024-01-31 18:15:46.68, "
                f"with day and month in the same order on every row; found {show(value)}"
            )
        if len(self._columns) > 1 and not self._ambiguous and len({*readings} - {None}) > 1:
            self._ambiguous = value, line

    def microseconds(self) -> "array[int]":
        if not self._ambiguous:
            return next(iter(self._columns.values()), self._times)
        spans = {order: max(column) - min(column) for order, column in self._columns.items()}
        likely = max(_ALMOST_A_YEAR_US, 2 * min(spans.values()))
        order, *others = (order for order, span in spans.items() if span < likely)
        if len(others) + 1 < len(spans):
            self.note = f"dates are read {ORDERS[order]} first, as another order would span years"
        times = self._columns[order]
        # If every row falls on one day, it does not matter which.
        for other in others:
            if len({a - b for a, b in zip(times, self._columns[other], strict=True)}) > 1:
                value, line = self._ambiguous
                raise RowError(
                    f"{self._field}: {show(value)} could have the {ORDERS[order]} or the "
                    f"{ORDERS[other]} first, and no row settles it; write dates like 2024-01-31",
                    line,
                )
        return times

    def may_be_days(self) -> bool:
        """Whether the numbers could be dates as a spreadsheet counts them."""
        if self.kind != "numbers" or self._certain or self._unit != "s":
            return False
        first, last = _SPREADSHEET_DAYS
        return all(first <= time / 1e6 < last for time in self._times)

    def _read(self, value: object) -> tuple[str, int | Readings]:
        if isinstance(value, str) and len(value) < 100:
            text = value.strip().removeprefix("'")
            if ":" in text or (number := self._number(text)) is None:
                return "dates", read_date(text)
            value = number
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 4e18:
            microseconds = round(value * UNITS_US[self._unit_of(abs(value))])
            if abs(microseconds) > 4e18:
                raise RowError(f"{self._field}: {show(value)} is too large for its --time-unit")
            return "numbers", microseconds
        return "dates", NO_READINGS

    def _unit_of(self, size: float) -> str:
        unit = self._unit
        if size > _UNIX_UNITS[-1][0] and not self._given:
            unit = next(unit for above, unit in _UNIX_UNITS if size > above)
        if self.kind is None:
            if not self._certain and _UNIX_SECONDS[0] < size < _UNIX_SECONDS[1]:
                unit = self._unit = "s"
            if not self._certain or unit != self._unit:
                self.note = (
                    f"{self._field} is taken to be in {_UNIT_NAMES[unit]}; "
                    "pass --time-unit if it is not"
                )
        return unit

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
