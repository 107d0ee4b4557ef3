"""Dates with a time of day. Without a zone, they are UTC."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from patcher.extras import needs_analysis_extra

ORDERS = ("day", "month", "year")
# Microseconds since 1970 with each of ORDERS first; None if it cannot be first.
Readings = tuple[int | None, ...]
NO_READINGS: Readings = (None,) * len(ORDERS)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_TIME_OF_DAY = re.compile(r"(?<!\d)(\d\d?:\d\d)(?::([0-5]\d|60)(?:[.,](\d+))?)?")
# dateutil refuses "2023:23:59" and "+0000 UTC", and reads "GMT+1" as an hour behind.
_STUMBLING = re.compile(r"(?<=\d{4}):|_|UTC|GMT", re.IGNORECASE)


def read_date(text: str) -> int | Readings:
    """One reading for an ISO date, whose order is not in doubt."""
    try:
        return _microseconds(datetime.fromisoformat(text))
    except ValueError:
        text = _STUMBLING.sub(" ", text)
    if not (match := _TIME_OF_DAY.search(text)):
        return NO_READINGS
    minute, second, fraction = match.groups("0")
    offset = int(second) * 10**6 + int(fraction[:6].ljust(6, "0"))
    readings = _read_minute(text[: match.start()], minute, text[match.end() :])
    return tuple(None if reading is None else reading + offset for reading in readings)


@lru_cache(maxsize=1024)  # A trace has many rows a minute, and dateutil is slow.
def _read_minute(before: str, minute: str, after: str) -> Readings:
    with needs_analysis_extra("a date that is not written like 2024-01-31 18:15:46"):
        from dateutil.parser import parse
    number = re.search(r"\d+", f"{before} {after}")
    first = int(number[0]) if number else 0
    readings = []
    for order in ("year",) * len(ORDERS) if first > 99 else ORDERS:
        try:
            moment = parse(
                before + minute + after,
                dayfirst=order == "day",
                yearfirst=order == "year",
                default=datetime.min,
                tzinfos=_zone,
            )
            # Where the order that it is asked for is impossible, dateutil takes another.
            fits = moment.year > 1 and getattr(moment, order) % 100 == first % 100
            readings.append(_microseconds(moment) if fits else None)
        except (ValueError, ArithmeticError):
            readings.append(None)
    return tuple(readings)


def _zone(name: str | None, offset_s: int | None) -> int:
    if name and offset_s is None:
        raise ValueError("a zone's abbreviation, such as CST, can mean several")
    return offset_s or 0


def _microseconds(moment: datetime) -> int:
    return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)) // _MICROSECOND
