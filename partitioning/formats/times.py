"""Times as a graph stores them, and the checks that times from different places can be compared.

A time is a float64: the user's own number, or for a timestamp or a date the seconds since 1970 in UTC. That keeps
microseconds, and rounding never puts two times in the wrong order.
"""

import bisect
import contextlib
import datetime
import functools
import math
import zoneinfo
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from partitioning.formats.time_units import DAY, EPOCH, TICKS_PER_SECOND, YYYYMMDD, from_seconds, to_seconds, unit_of
from partitioning.io import InputError

TimeKind = Literal["zoned", "local", "date", "number"]
_YEARS_AHEAD = 3  # of today, up to which changes of the clocks are known
_IN_WORDS = {
    "zoned": "timestamps with a time zone",
    "local": "timestamps without a time zone",
    "date": "dates",
    "number": "plain numbers",
}


@dataclass(frozen=True)
class Timeline:
    """The kind of a graph's times, and its first and last. If no row has a time, those are its date features'."""

    kind: TimeKind
    earliest: float
    latest: float
    zone: str | None = None  # of zoned times: a name or an offset. A date beside them begins at midnight there.
    now: float | None = None  # the `end`, where that is not just after the `latest`
    # These two are set only if no row has a time.
    bulk_until: float | None = None  # all but the latest hundredth of the past dates come before this
    read_on: float | None = None  # the day on which the tables were partitioned

    @property
    def end(self) -> float:
        """The time at which the tables end. A few stray rows, long after all others, do not move it."""
        return just_after(self.latest) if self.now is None else self.now

    @property
    def unit(self) -> str | None:
        """What plain numbers stand for, if they look like moments. A count that starts near 0 does not."""
        if self.kind != "number":
            return "epoch seconds"
        last = math.floor(min(self.latest, self.end))
        unit = unit_of(last)
        if unit == YYYYMMDD:
            return unit if unit_of(self.earliest) == YYYYMMDD else None
        return unit if self.earliest > last / 4 else None

    def shifted(self, time: float, seconds: float) -> float:
        """Returns the time that is some seconds later. The timeline must have a `unit`."""
        assert self.unit
        return from_seconds(to_seconds(time, self.unit) + seconds, self.unit)

    def start_of_day(self, time: float) -> float:
        """Returns the last midnight up to a time, in the timeline's own zone. The timeline must have a `unit`."""
        return self.parse(self.show_day(time), "the day", "the graph")

    def show(self, time: float) -> str:
        """Returns a time as --at takes it."""
        if self.kind == "number":
            return f"{time:.0f}" if time == round(time) else repr(time)
        try:
            moment = EPOCH + datetime.timedelta(seconds=time)
        except OverflowError:
            return f"{time:g} s after 1970"
        return (moment if self.kind == "zoned" else moment.replace(tzinfo=None)).isoformat().removesuffix("T00:00:00")

    def show_day(self, time: float) -> str:
        """Returns the date of a time, in the timeline's own zone. A plain counter stays as it is."""
        if not self.unit:
            return self.show(time)
        moment = EPOCH + datetime.timedelta(seconds=to_seconds(time, self.unit))
        return moment.astimezone(time_zone(self.zone)).date().isoformat()

    def check_comparable(self, ours: str, other: "Timeline", theirs: str) -> None:
        """Refuses times of another kind or unit. `ours` and `theirs` say where each are from."""
        if common_kind({ours: self.kind, theirs: other.kind}) != "number":
            return
        check_units({ours: (self.earliest, self.latest), theirs: (other.earliest, other.latest)})
        apart = self.earliest > 10 * abs(other.latest) or other.earliest > 10 * abs(self.latest)
        if apart and self.unit != other.unit:
            raise different_units(self, ours, other, theirs)

    def parse(self, text: str, flag: str, where: object) -> float:
        """Reads a time that the user gave for the graph `where`.

        If that has zones, a date or a time without a zone is in its zone.
        """
        kind, time = self._read(text.strip())
        if not math.isfinite(time):
            raise InputError(
                f"{flag} {text!r} is not a valid time for {where}, which has {_IN_WORDS[self.kind]}, such as "
                f"{self.show(self.latest)}."
            )
        self.check_comparable(str(where), Timeline(kind, time, time), flag)
        return time

    def _read(self, text: str) -> tuple[TimeKind, float]:
        """Returns the kind and the value of a time in words. The value is NaN if they are no time."""
        if self.kind == "number":
            with contextlib.suppress(ValueError):
                return "number", float(text)
        try:
            moment = datetime.datetime.fromisoformat(text)
        except ValueError:
            return self.kind, math.nan
        kind: TimeKind = "zoned" if moment.tzinfo else self.kind
        if self.kind == "date":  # its days end when they end for whoever asks
            moment = moment.replace(tzinfo=datetime.UTC)
        elif not moment.tzinfo:
            moment = moment.replace(tzinfo=time_zone(self.zone))
        seconds = (moment - EPOCH).total_seconds()
        if self.kind == "number":
            return "number", from_seconds(seconds, self.unit) if self.unit else math.nan
        return kind, seconds


def time_zone(name: str | None) -> datetime.tzinfo:
    """Returns the zone that Arrow calls `name`, such as Asia/Tokyo or +09:00. None is UTC."""
    if name is None:
        return datetime.UTC
    if name.startswith(("+", "-")):
        return datetime.datetime.strptime(name, "%z").tzinfo or datetime.UTC
    return zoneinfo.ZoneInfo(name)


def utc_offset(zone: str | None, time: float) -> float:
    """Returns the seconds by which the clocks of a zone are ahead of UTC at some time."""
    moment = (EPOCH + datetime.timedelta(seconds=time)).astimezone(time_zone(zone))
    return (moment.utcoffset() or datetime.timedelta()).total_seconds()


def start_of_today() -> float:
    return datetime.datetime.now(datetime.UTC).timestamp() // DAY * DAY


class DelayInZone(float):
    """The delay of rows that are dated by the day, in a zone whose clocks change. Its value is the one that is stored.

    Attributes:
        changes: From each of these times on, rows show so many more seconds early.
    """

    changes: list[tuple[float, float]]


def delay_in_zone(delay: float, timeline: Timeline | None) -> float:
    """Returns a table's stored delay as one that ends at midnight in the graph's zone, all year round."""
    if not delay or not timeline or not timeline.zone:
        return delay
    first = timeline.earliest // DAY * DAY - DAY
    changes = _clock_changes(timeline.zone, first, start_of_today() + _YEARS_AHEAD * 365 * DAY)
    if not changes:
        return delay
    in_zone = DelayInZone(delay)
    if delay == DAY:  # the rows are at the zone's own midnights, so only the day of a change is shorter or longer
        in_zone.changes = [*changes, *((time + DAY, -step) for time, step in changes)]
    else:  # they are dates, which are stored as midnights in UTC
        in_zone.changes = [(-math.inf, utc_offset(timeline.zone, first) + delay - DAY), *changes]
    return in_zone


@functools.lru_cache(maxsize=16)
def _clock_changes(zone: str, first: float, last: float) -> list[tuple[float, float]]:
    """Returns when a zone's clocks were put forward or back, and by how many seconds."""
    changes = []
    for week in range(int(first), int(last), 7 * DAY):
        before = utc_offset(zone, week)
        after = utc_offset(zone, week + 7 * DAY)
        if after != before:
            changes.append((_first_change(zone, range(week, week + 7 * DAY + 1)), after - before))
    return changes


def _first_change(zone: str, seconds: range) -> float:
    before = utc_offset(zone, seconds.start)
    return seconds[bisect.bisect_left(seconds, True, key=lambda time: utc_offset(zone, time) != before)]


def visible_before(time: Any, delay: float) -> Any:
    """Returns the time before which a row must lie to be visible at `time`, a number or an array.

    A row that is dated by the day has a `delay` of a day, and is visible from the very start of the next.
    """
    if not delay:
        return time
    cutoff = time - delay * (1 - 1e-9)
    for since, step in delay.changes if isinstance(delay, DelayInZone) else ():
        cutoff = cutoff + step * (time >= since)
    return cutoff


def just_after(time: float) -> float:
    return math.nextafter(time, math.inf)


def common_kind(kinds: Mapping[str, TimeKind]) -> TimeKind:
    """Returns the kind of the times in several places, or refuses them. Dates go with timestamps of either kind."""
    places = {kind: where for where, kind in kinds.items() if kind != "date" or "number" in kinds.values()}
    if len(places) > 1:
        found = ", and ".join(f"{where} has {_IN_WORDS[kind]}" for kind, where in places.items())
        fix = "Convert the numbers to timestamps" if "number" in places else "Give all of them a time zone, or none"
        raise InputError(f"These times cannot be compared: {found}. {fix}.")
    return next(iter(places), "date")


def check_units(ranges: Mapping[str, tuple[float, float]]) -> None:
    """Refuses numbers that look like times since 1970 in more than one unit, given each place's lowest and highest."""
    units = {}
    for where, ends in ranges.items():
        for time in ends:
            unit = unit_of(time)
            if unit in TICKS_PER_SECOND:
                units[unit] = f"{where} has {time:.0f}, as in {unit}"
    if len(units) > 1:
        raise InputError(
            f"These times seem to be in different units: {', and '.join(units.values())}. Convert all to one unit, or "
            "to timestamps."
        )


def different_units(one: Timeline, one_place: str, other: Timeline, other_place: str) -> InputError:
    """Returns the refusal of two ranges of numbers that lie too far apart to be times of one clock."""

    def described(timeline: Timeline, where: str) -> str:
        span = f"{where} has {timeline.show(timeline.earliest)} to {timeline.show(timeline.latest)}"
        return f"{span}, as in {timeline.unit}" if timeline.unit else span

    return InputError(
        f"These times seem to be in different units: {described(one, one_place)}, and "
        f"{described(other, other_place)}. Convert all to one unit, or to timestamps."
    )
