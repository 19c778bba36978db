"""Finds the dates that databases and libraries write in place of a missing one, such as 1970-01-01 and 9999-12-31."""

import numpy as np

from partitioning.formats.time_units import DAY, TICKS_PER_SECOND, YYYYMMDD, unit_of


def _seconds(date: str) -> float:
    return float(np.datetime64(date, "s").astype(np.int64))


_FIRST_HONEST = _seconds("1000-01-02")
_LAST_HONEST = _seconds("2098-12-31")  # 2099, 2262, 2999 and 9999 all mean "never"
_ZERO_DAYS = [
    _seconds("1677-09-22"),  # the lowest of pandas
    _seconds("1753-01-01"),  # the lowest of SQL Server
    _seconds("1754-08-31"),  # the year 1, overflowed as nanoseconds
    _seconds("1816-03-30"),  # 9999-12-31, likewise
    _seconds("1899-12-31"),  # day 0 or 1 of a spreadsheet, and 1900-01-01
]
_ZONES = 14 * 3600  # the farthest that a zone can move a midnight
_WRONG_UNIT = 25 * DAY  # today's epoch seconds, read as milliseconds, lie before this
_NEARBY = 2 * 365 * DAY
_EPOCH_SECONDS_OF_9999 = 2.5337e11, 2.5341e11


def _far_placeholders(times: np.ndarray) -> np.ndarray:
    found: np.ndarray = (times < _FIRST_HONEST) | (times > _LAST_HONEST)
    if (times < _seconds("1901-01-01")).any():
        for day in _ZERO_DAYS:
            found |= np.abs(times - day) <= DAY + _ZONES
    return found


def placeholder_dates(times: np.ndarray) -> np.ndarray:
    """Returns which values of a date feature are placeholders."""
    found: np.ndarray = _far_placeholders(times) | (np.abs(times) <= _ZONES)
    return found


def placeholder_times(times: np.ndarray) -> np.ndarray:
    """Returns which rows' times are placeholders. Early 1970 is honest where other rows lie in the years around it."""
    near_zero = (times >= -_ZONES) & (times <= _WRONG_UNIT)
    if near_zero.any() and (np.abs(times[~near_zero]) < _NEARBY).any():
        return _far_placeholders(times)
    found: np.ndarray = _far_placeholders(times) | near_zero
    return found


def placeholder_numbers(numbers: np.ndarray) -> np.ndarray:
    """Does the same for times that are numbers. 0 and -1 count only beside numbers that look like moments."""
    zeros: np.ndarray = np.abs(numbers) <= 1
    unit = unit_of(numbers[~zeros].min(initial=np.inf))
    if unit is None:
        return np.zeros_like(zeros)
    if unit == YYYYMMDD:
        return zeros | (numbers == 99991231) | (numbers == 19700101)
    seconds = numbers / TICKS_PER_SECOND[unit]
    first, last = _EPOCH_SECONDS_OF_9999
    found: np.ndarray = zeros | ((seconds > first) & (seconds < last))
    return found
