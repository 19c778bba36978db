"""Times as a graph stores them, and the checks that times from different places can be compared.

A time is a float64: the user's own number, or for a timestamp or a date the seconds since 1970 in UTC. That keeps
microseconds, and rounding never puts two times in the wrong order.
"""

import datetime
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from partitioning.io import InputError

TimeKind = Literal["zoned", "local", "date", "number"]
_IN_WORDS = {
    "zoned": "timestamps with a time zone",
    "local": "timestamps without a time zone",
    "date": "dates",
    "number": "plain numbers",
}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_EPOCH_SECONDS = 6e8, 4e9  # from 1989 to 2096


@dataclass(frozen=True)
class Timeline:
    """The kind of a graph's times, and its first and last. Without timed edges, those are its timestamp features'."""

    kind: TimeKind
    earliest: float
    latest: float

    @property
    def end(self) -> float:
        """The first time from which everything is visible."""
        return just_after(self.latest)

    def show(self, time: float) -> str:
        """Returns a time as --at takes it."""
        if self.kind == "number":
            return f"{time:.0f}" if time == round(time) else repr(time)
        try:
            moment = _EPOCH + datetime.timedelta(seconds=time)
        except OverflowError:
            return f"{time:g} s after 1970"
        return (moment if self.kind == "zoned" else moment.replace(tzinfo=None)).isoformat().removesuffix("T00:00:00")

    def check_comparable(self, ours: str, other: "Timeline", theirs: str) -> None:
        """Refuses times of another kind or unit. `ours` and `theirs` say where each are from."""
        if common_kind({ours: self.kind, theirs: other.kind}) == "number":
            check_units({ours: (self.earliest, self.latest), theirs: (other.earliest, other.latest)})

    def parse(self, text: str, flag: str, where: object) -> float:
        """Reads a time that the user gave for the graph `where`. If that has zones, one without is in UTC."""
        try:
            if self.kind == "number":
                if not math.isfinite(time := float(text)):
                    raise ValueError(text)
            else:
                moment = datetime.datetime.fromisoformat(text.strip())
                time = (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH).total_seconds()
        except ValueError:
            raise InputError(
                f"{flag} {text!r} is no time for {where}, which has {_IN_WORDS[self.kind]}, such as "
                f"{self.show(self.latest)}."
            ) from None
        kind: TimeKind = "zoned" if self.kind != "number" and moment.tzinfo else self.kind
        self.check_comparable(str(where), Timeline(kind, time, time), flag)
        return time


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
    units = {
        unit: f"{where} has {time:.0f}, as in epoch {unit}"
        for where, ends in ranges.items()
        for time in ends
        for power, unit in enumerate(_UNITS)
        if _EPOCH_SECONDS[0] <= time / 1000**power <= _EPOCH_SECONDS[1]
    }
    if len(units) > 1:
        raise InputError(
            f"These times seem to be in different units: {', and '.join(units.values())}. Convert all to one unit, or "
            "to timestamps."
        )
