"""The times at which a question is asked, each with the window that its label looks at, and with its split."""

import calendar
import datetime
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.formats.manifest import Question
from partitioning.formats.time_units import DAY, EPOCH, from_seconds, is_month, months_later, to_seconds
from partitioning.formats.times import Timeline, time_zone
from partitioning.io import InputError, log
from partitioning.tables.horizon import parse_horizon

MAX_TIMES = 100_000
_MONTHS = re.compile(r"([0-9]{1,3}) *(?:(mo|months?)|y|years?)")
_MEAN_GAPS = 20  # chance leaves no longer gap between two events


@dataclass(frozen=True)
class Span:
    """A length of time. Months and whole days go by the zone's calendar, so midnights stay midnights."""

    timeline: Timeline
    months: int
    length: float  # beside the months: in seconds, or in the times' own numbers if those have no unit

    @classmethod
    def parse(cls, text: str, key: str, timeline: Timeline) -> Self:
        found = _MONTHS.fullmatch(text.strip().casefold())
        if found and timeline.unit:
            span = cls(timeline, int(found[1]) * (1 if found[2] else 12), 0)
        else:
            span = cls(timeline, 0, parse_horizon(text, timeline, f"`{key}`"))
        if not span.months and not span.length:
            raise InputError(f"`{key}` is {text!r}, and must be longer than 0.")
        return span

    @property
    def is_whole_days(self) -> bool:
        return self.length % DAY == 0

    def after(self, time: float, count: int = 1) -> float:
        """Returns the time that is `count` spans later."""
        timeline = self.timeline
        unit = timeline.unit
        if not unit:
            are_months = is_month(timeline.earliest) and is_month(timeline.latest)
            return months_later(time, count * self.length) if are_months else time + count * self.length
        if not self.is_whole_days:
            return timeline.shifted(time, count * self.length)
        moment = (EPOCH + datetime.timedelta(seconds=to_seconds(time, unit))).astimezone(time_zone(timeline.zone))
        year, month = divmod(12 * moment.year + moment.month - 1 + count * self.months, 12)
        day = min(moment.day, calendar.monthrange(year, month + 1)[1])
        moment = moment.replace(year=year, month=month + 1, day=day) + datetime.timedelta(seconds=count * self.length)
        return from_seconds((moment - EPOCH).total_seconds(), unit)


class Window(NamedTuple):
    """One time of a question. Its label is of [time, end), and its entities had an event in [active_from, time)."""

    time: float
    end: float
    active_from: float
    split: int


class EventTimes(NamedTuple):
    """What is known of the times of a question's events."""

    timeline: Timeline  # whose `latest` is not that of a stray row
    rows: int
    by_day: bool  # they are dated by the day


def windows_of(question: Question, events: EventTimes) -> list[Window]:
    """Returns the windows in order of time. Refuses a question that leaves none to some split."""
    timeline = events.timeline
    horizon = _span(question.horizon, "horizon", events)
    every = _span(question.every, "every", events) if question.every else horizon
    active = _span(question.active, "active", events) if question.active else None
    until = _until(question, horizon, events)
    test_from = _time(question.test_from, "test-from", events) if question.test_from else horizon.after(until, -1)
    val_from = _time(question.val_from, "val-from", events) if question.val_from else horizon.after(test_from, -1)

    def forward(start: float, end: float) -> Iterator[float]:
        for time in _steps(start, every, 1):
            if horizon.after(time) > end:
                return
            yield time

    def backward(start: float) -> Iterator[float]:
        for time in _steps(start, every, -1):
            if time < timeline.earliest:
                return
            yield time

    test = list(forward(test_from, until))
    if not test:
        raise _no_window(question, "test", f"`test-from`, {timeline.show(test_from)}", "the end", until, timeline)
    val = list(forward(val_from, test_from))
    if not val:
        raise _no_window(
            question, "validation", f"`val-from`, {timeline.show(val_from)}", "`test-from`", test_from, timeline
        )
    train = list(backward(horizon.after(val_from, -1)))[::-1]
    if not train:
        first = f"the first event, {timeline.show(timeline.earliest)}"
        raise _no_window(question, "training", first, "`val-from`", val_from, timeline)
    return [
        Window(time, horizon.after(time), active.after(time, -1) if active else time, split)
        for split, times in {TRAIN: train, VAL: val, TEST: test}.items()
        for time in times
    ]


def _steps(start: float, every: Span, direction: int) -> Iterator[float]:
    for count in range(MAX_TIMES):
        yield every.after(start, direction * count)
    raise InputError(f"It is asked at over {MAX_TIMES:,} times, which is the limit. Give a longer `every`.")


def _no_window(question: Question, split: str, start: str, end_name: str, end: float, timeline: Timeline) -> InputError:
    return InputError(
        f"No {split} window of {question.horizon} fits between {start}, and {end_name}, {timeline.show(end)}. Shorten "
        f"`horizon`, or set `val-from` and `test-from` within the events, which run from "
        f"{timeline.show(timeline.earliest)} to {timeline.show(timeline.latest)}."
    )


def _span(text: str, key: str, events: EventTimes) -> Span:
    span = Span.parse(text, key, events.timeline)
    if events.by_day and not span.is_whole_days:
        raise InputError(f"`{key}` is {text!r}, and the events are dated by the day. Give whole days.")
    return span


def _time(text: str, key: str, events: EventTimes) -> float:
    time = events.timeline.parse(text, f"`{key}`", "the events' table")
    if events.timeline.kind == "date" and time % DAY:
        raise InputError(f"`{key}` is {text!r}, and the events are dated by the day. Give a day without a time.")
    return time


def reaches(events: EventTimes, horizon: Span, time: float) -> bool:
    """Returns whether the events go on until `time`, but for a usual pause."""
    timeline = events.timeline
    last = timeline.latest
    length = horizon.after(last) - last
    usual_gap = min(_MEAN_GAPS * (last - timeline.earliest) / events.rows, length / 2)
    one_day = timeline.shifted(last, DAY) - last if timeline.unit else 1
    return time <= last + max(usual_gap, one_day if one_day <= length else 0)


def _until(question: Question, horizon: Span, events: EventTimes) -> float:
    """A window that goes on after the tables end would count events that are not in them yet as none."""
    timeline = events.timeline
    last = timeline.latest
    if not question.until:
        return last
    until = _time(question.until, "until", events)
    if reaches(events, horizon, until):
        return until
    log.warning(
        "`until` is %s, but the events end at %s. No window goes beyond that.", question.until, timeline.show(last)
    )
    return last
