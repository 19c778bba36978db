"""Finds when a graph's tables end, and which of them are dated by the day, from small sketches of their times.

"Now" must not be the largest time at hand, or one mistyped row would make every other node look older. So the latest
hundredth of the rows count only while they follow the others without a long gap.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np

from partitioning.formats.time_units import DAY, TICKS_PER_SECOND, YYYYMMDD, is_month, months_later, unit_of
from partitioning.formats.times import (
    TimeKind,
    Timeline,
    delay_in_zone,
    just_after,
    start_of_today,
    utc_offset,
    visible_before,
)

_QUARTER_HOUR = 900
_QUARTERS_PER_DAY = DAY // _QUARTER_HOUR
_STRAY_SHARE = 0.01
_FEWEST_ROWS = 20  # among fewer, none can be told to be stray
_SHORTEST_GAP = 7 * DAY
_LONE_ROWS = 8  # so few are no batch, such as a season's first race
_MEAN_GAPS = 20  # chance leaves no longer gap between two rows
_MIDNIGHT_SHARE = 0.4  # of the rows. Even times that are six hours apart have fewer at midnight.
# A smaller share counts too, if no other time of day comes near it: one of the table's sources gives only dates.
_LEAST_MIDNIGHT_SHARE = 0.05
_TIMES_ANY_OTHER = 4


class Sketch(TypedDict):
    """What a task reports of some times."""

    earliest: float
    times: list[float]  # from the latest down: all of the last few, and then ever fewer
    rows: list[int]  # that each of those stands for
    by_quarter_hour: list[int]  # the rows that lie exactly on each quarter hour of the day, in UTC


def sketch(times: np.ndarray) -> list[Sketch]:
    """Returns a sketch of one column of times, or none if all are missing."""
    ordered = np.sort(times[~np.isnan(times)])[::-1]
    if not len(ordered):
        return []
    ranks = np.unique(np.geomspace(1, len(ordered), 128).round().astype(np.int64))
    ticks = TICKS_PER_SECOND.get(unit_of(ordered[0]) or "", 1)
    quarters = ordered / (ticks * _QUARTER_HOUR)
    whole = quarters[quarters == np.floor(quarters)]
    by_quarter_hour = np.bincount((whole % _QUARTERS_PER_DAY).astype(np.int64), minlength=_QUARTERS_PER_DAY)
    found = Sketch(
        earliest=float(ordered[-1]),
        times=ordered[ranks - 1].tolist(),
        rows=np.diff(ranks, prepend=0).tolist(),
        by_quarter_hour=by_quarter_hour.tolist(),
    )
    return [found]


class TimeColumn(NamedTuple):
    """The sketches of all of one column, merged."""

    earliest: float
    times: np.ndarray  # from the latest down
    ranks: np.ndarray  # the rows that are at least as late as each
    by_quarter_hour: np.ndarray

    @classmethod
    def of(cls, sketches: list[Sketch]) -> "TimeColumn":
        times = np.concatenate([piece["times"] for piece in sketches])
        rows = np.concatenate([piece["rows"] for piece in sketches])
        order = np.argsort(-times, kind="stable")
        earliest = min(piece["earliest"] for piece in sketches)
        by_quarter_hour = np.sum([piece["by_quarter_hour"] for piece in sketches], axis=0)
        return cls(earliest, times[order], rows[order].cumsum(), by_quarter_hour)

    @property
    def latest(self) -> float:
        return float(self.times[0])

    @property
    def rows(self) -> int:
        return int(self.ranks[-1])

    @property
    def bulk_until(self) -> float:
        """The latest time apart from those of the rows that may be stray. An undirected edge is two rows."""
        if self.rows < _FEWEST_ROWS:
            return self.latest
        return self._after_the_latest(max(_STRAY_SHARE * self.rows, 2))

    def _after_the_latest(self, rows: float) -> float:
        return float(self.times[np.searchsorted(self.ranks, rows, "right").clip(max=len(self.times) - 1)])

    def last_honest(self, kind: TimeKind) -> float:
        """Returns the latest time that is not stray."""
        last = self.bulk_until
        timeline = Timeline(kind, self.earliest, last)
        shortest = timeline.shifted(last, _SHORTEST_GAP) - last if timeline.unit else last - self.earliest
        last_tenth = last - self._after_the_latest(self.rows / 10)
        mean_gap = last_tenth / (self.rows / 10)
        is_later = self.times > last
        for time, rows in zip(self.times[is_later][::-1].tolist(), self.ranks[is_later][::-1].tolist(), strict=True):
            usual_gap = last_tenth / 3 if rows > _LONE_ROWS else min(last_tenth / 3, _MEAN_GAPS * mean_gap)
            if time - last > (max(usual_gap, shortest) or math.inf):
                break
            last = time
        return last

    def delay(self, kind: TimeKind, zone: str | None) -> float:
        """Returns how long after its time a row may show: a day if the rows are dated by the day, and otherwise 0.

        `kind` is the column's own, and `zone` the graph's.
        """
        if kind == "number":
            ticks = TICKS_PER_SECOND.get(Timeline(kind, self.earliest, self.bulk_until).unit or "", 0)
            return DAY * ticks if self._at_midnights([0]) or self._at_one_time_of_day(DAY * ticks) else 0
        offsets = [utc_offset(zone, self.bulk_until - days * DAY) for days in (0, 91, 182, 273)]
        if kind == "zoned":
            midnights = list({int(-offset % DAY) // _QUARTER_HOUR for offset in [0, *offsets]})
            zone_is_unknown = not any(offsets) or self.by_quarter_hour[midnights].any()
            return DAY if self._at_midnights(midnights) or (zone_is_unknown and self._at_one_time_of_day(DAY)) else 0
        if self._at_midnights([0]):
            # They are stored as midnights in UTC, but their days end in the graph's zone. `delay_in_zone` knows them
            # by a delay other than a day, so London takes its offset of the summer.
            return DAY - (min(offsets) or max(offsets))
        # Local times may well be all at 08:00. But if summer time moves them by an hour, they were converted to UTC.
        moves_by_an_hour = self.by_quarter_hour.max() < (1 - _LEAST_MIDNIGHT_SHARE) * self.rows
        return DAY if moves_by_an_hour and self._at_one_time_of_day(DAY) else 0

    def _at_midnights(self, quarter_hours: list[int]) -> bool:
        at_midnight = self.by_quarter_hour[quarter_hours].sum()
        at_any_other = np.delete(self.by_quarter_hour, quarter_hours).max()
        stands_out = at_midnight > max(_LEAST_MIDNIGHT_SHARE * self.rows, _TIMES_ANY_OTHER * at_any_other, _FEWEST_ROWS)
        return bool(at_midnight > _MIDNIGHT_SHARE * self.rows or stands_out)

    def _at_one_time_of_day(self, day: float) -> bool:
        """Spark and others convert to UTC. Another zone's midnights are then one time of day, or two in a year."""
        within_an_hour = self.by_quarter_hour + np.roll(self.by_quarter_hour, 4)
        return bool(within_an_hour.max() > 0.9 * self.rows and self.latest - self.earliest >= day)


def _end_of(time: float, delay: float, timeline: Timeline) -> float:
    """Returns the first time from which a row at `time` is visible."""
    if not delay:
        return just_after(time)
    in_zone = delay_in_zone(delay, timeline)
    ends = [time + delay + hours * 3600 for hours in (-1, 0, 1)] if timeline.zone else [time + delay]
    return next((end for end in ends if time < visible_before(end, in_zone)), ends[-1])


def _next_number(column: TimeColumn, last: float) -> float:
    """Returns the day, the month or the count after the `last`. Training, too, asks only at such whole numbers."""
    timeline = Timeline("number", column.earliest, last)
    if timeline.unit == YYYYMMDD:
        return timeline.shifted(last, DAY)
    if timeline.unit or (column.times % 1).any() or abs(last) >= 2**53:  # from there on, a float cannot count in ones
        return just_after(last)
    return months_later(last, 1) if is_month(column.earliest) and is_month(last) else last + 1


def timeline_of_rows(kind: TimeKind, zone: str | None, columns: Collection[tuple[TimeColumn, float]]) -> Timeline:
    """Returns the timeline of a graph whose rows have times, given each column of those with its delay."""
    earliest = min(column.earliest for column, _ in columns)
    latest = max(column.latest for column, _ in columns)
    timeline = Timeline(kind, earliest, latest, zone)
    ends = []
    for column, delay in columns:
        last = column.last_honest(kind)
        ends.append(_next_number(column, last) if kind == "number" and not delay else _end_of(last, delay, timeline))
    return replace(timeline, now=max(ends))


def timeline_of_dates(kind: TimeKind, zone: str | None, columns: list[TimeColumn]) -> Timeline:
    """Returns the timeline of a graph that has only date features.

    Its tables end with the last of the dates that have happened. A column that reaches into the future, such as a
    contract's end, says nothing about that. If all do, the tables are taken to be today's.
    """
    today = start_of_today()
    past = [column for column in columns if column.bulk_until <= today + 2 * DAY]
    ends = []
    for column in past:
        last = min(column.last_honest(kind), max(column.bulk_until, today + DAY))
        ends.append(_end_of(last, column.delay(kind, zone), Timeline(kind, column.earliest, last, zone)))
    return Timeline(
        kind,
        earliest=min((column.earliest for column in columns), default=today),
        latest=max((column.latest for column in columns), default=today),
        zone=zone,
        now=max(ends, default=today),
        bulk_until=max((column.bulk_until for column in past), default=today),
        read_on=today,
    )
