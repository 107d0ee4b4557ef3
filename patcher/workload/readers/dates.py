"""Dates with a time of day, in the common spellings. Without a zone, they are UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

# Microseconds since 1970, if the day comes first and if the month does; None if impossible.
Readings = tuple[int | None, int | None]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_TIME_OF_DAY = re.compile(
    r"(?:^|[\sT_]|(?<=\d{4}):)(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?"
    r"\s*(?:([ap])\.?m\b\.?)?\s*(?:z\b|utc|gmt)?\s*(?:([+-])(\d\d?):?(\d\d)?)?(?:\s*utc)?",
    re.IGNORECASE,
)
_FILLER = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bat\b|(?<=\d)(?:st|nd|rd|th)", re.I)
_WITH_MONTH_NAME = ("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_DAY_FIRST = ("%Y %m %d", "%d %m %Y", "%d %m %y", *_WITH_MONTH_NAME)
_MONTH_FIRST = ("%Y %m %d", "%m %d %Y", "%m %d %y", *_WITH_MONTH_NAME)


def read_date(text: str) -> Readings:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return _read_other_spelling(text)
    microseconds = (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)) // _MICROSECOND
    return microseconds, microseconds


def _read_other_spelling(text: str) -> Readings:
    match = _TIME_OF_DAY.search(text)
    if not match:
        return None, None
    hour, minute, second, fraction, half, sign, zone_hours, zone_minutes = match.groups("")
    hours = int(hour)
    if hours > (12 if half else 23) or int(minute) > 59 or int(second or 0) > 60:
        return None, None
    if half:
        hours = hours % 12 + (12 if half in "pP" else 0)
    zone = (int(zone_hours or 0) * 60 + int(zone_minutes or 0)) * (-1 if sign == "-" else 1)
    seconds = (hours * 60 + int(minute) - zone) * 60 + int(second or 0)
    offset = seconds * 10**6 + int(fraction[:6].ljust(6, "0"))
    day_first, month_first = _midnights(f"{text[: match.start()]} {text[match.end() :]}")
    return (
        None if day_first is None else day_first + offset,
        None if month_first is None else month_first + offset,
    )


@lru_cache(maxsize=1024)  # A trace has many rows a day, and strptime is slow.
def _midnights(date: str) -> Readings:
    words = re.findall(r"[^\W_]+", _FILLER.sub("", date))
    plain = " ".join(word[:3] if word.isalpha() else word for word in words)
    return _midnight(plain, _DAY_FIRST), _midnight(plain, _MONTH_FIRST)


def _midnight(date: str, formats: tuple[str, ...]) -> int | None:
    for date_format in formats:
        with suppress(ValueError):
            return (datetime.strptime(date, date_format) - _NAIVE_EPOCH) // _MICROSECOND
    return None
