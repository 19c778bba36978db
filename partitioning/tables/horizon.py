"""Reads --horizon, which says how far the labels of a targets table look ahead."""

import re

from partitioning.formats.time_units import DAY, TICKS_PER_SECOND, YYYYMMDD
from partitioning.formats.times import Timeline
from partitioning.io import InputError

# A month and a year count as their longest, so that no window is taken for shorter than it is.
_SECONDS = {
    "s|secs?|seconds?": 1,
    "mins?|minutes?": 60,
    "h|hrs?|hours?": 3600,
    "d|days?": DAY,
    "w|weeks?": 7 * DAY,
    "mo|months?": 31 * DAY,
    "y|years?": 366 * DAY,
}
# The clock at the end is how Python and pandas print a time span.
_SPAN = re.compile(r"(?:(\d{1,9}(?:\.\d+)?) *([a-z]+))?,? *(?:(\d\d?):(\d\d):(\d\d))?")
_NUMBER = re.compile(r"\d{1,20}(\.\d*)?(e[-+]?\d\d?)?")
_LONGEST = 100 * 366 * DAY


def parse_horizon(text: str, timeline: Timeline, key: str = "--horizon") -> float:
    """Returns the horizon in seconds, or in the times' own numbers if the timeline has no `unit`."""
    if _NUMBER.fullmatch(text.strip()):
        return _from_number(float(text), timeline, key)
    seconds = _seconds(text)
    if seconds is None or seconds > _LONGEST:
        raise InputError(f"{key} {text!r} is not a span of time. Write it as '30 days' or '12 hours', or give 0.")
    if seconds and not timeline.unit:
        raise InputError(
            f"{key} {text!r} cannot be compared with times that are plain numbers, such as "
            f"{timeline.show(timeline.latest)}. Give it as a number in their unit."
        )
    return seconds


def _from_number(number: float, timeline: Timeline, key: str) -> float:
    if not number or not timeline.unit:
        return number
    if timeline.kind != "number":
        raise InputError(f"{key} {number:g} needs a unit. Write it as '{number:g} days' or '{number:g} hours'.")
    seconds = number * DAY if timeline.unit == YYYYMMDD else number / TICKS_PER_SECOND[timeline.unit]
    return min(seconds, _LONGEST)


def _seconds(text: str) -> float | None:
    found = _SPAN.fullmatch(text.strip().casefold())
    if not found or not any(found.groups()):
        return None
    amount, word, hours, minutes, seconds = found.groups(default="0")
    clock_seconds = 3600 * int(hours) + 60 * int(minutes) + int(seconds)
    if word == "0":
        return clock_seconds
    for pattern, length in _SECONDS.items():
        if re.fullmatch(pattern, word):
            return float(amount) * length + clock_seconds
    return None
