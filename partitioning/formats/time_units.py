"""Recognises numbers that stand for moments: counts since 1970 in some unit, and days written as 20260131."""

import contextlib
import datetime
import math

from partitioning.io import InputError

DAY = 86_400
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
YYYYMMDD = "dates as YYYYMMDD"
TICKS_PER_SECOND = {
    "epoch seconds": 1,
    "epoch milliseconds": 10**3,
    "epoch microseconds": 10**6,
    "epoch nanoseconds": 10**9,
}
_FIRST_SECOND = 6e8  # in 1989
_LAST_SECOND = 4e9  # in 2096


def unit_of(number: float) -> str | None:
    """Returns what a number looks like: a key of `TICKS_PER_SECOND`, `YYYYMMDD`, or None for any other."""
    for unit, ticks in TICKS_PER_SECOND.items():
        if _FIRST_SECOND <= number / ticks <= _LAST_SECOND:
            return unit
    if 19000101 <= number <= 20991231 and number == round(number):
        with contextlib.suppress(ValueError):
            to_seconds(number, YYYYMMDD)
            return YYYYMMDD
    return None


def to_seconds(number: float, unit: str) -> float:
    """Returns the seconds since 1970 that a number in `unit` stands for."""
    if unit != YYYYMMDD:
        return number / TICKS_PER_SECOND[unit]
    try:
        day = datetime.datetime.strptime(f"{number:.0f}", "%Y%m%d")
    except ValueError:
        raise InputError(f"The time {number:.0f} is not a date, and the other times are {YYYYMMDD}.") from None
    return day.replace(tzinfo=datetime.UTC).timestamp()


def from_seconds(seconds: float, unit: str) -> float:
    """Returns the number in `unit` for some seconds since 1970."""
    if unit != YYYYMMDD:
        return seconds * TICKS_PER_SECOND[unit]
    moment = EPOCH + datetime.timedelta(seconds=seconds)
    return float(moment.strftime("%Y%m%d"))


def is_month(number: float) -> bool:
    """Returns whether a number looks like a month that is written as 202601."""
    return 190001 <= number <= 209912 and number % 100 in range(1, 13)


def months_later(month: float, months: float) -> float:
    """Adds to a month that is written as 202601."""
    year, months_after_january = divmod(12 * (month // 100) + month % 100 - 1 + math.ceil(months), 12)
    return 100 * year + months_after_january + 1
