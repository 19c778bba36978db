"""Finds the time zone that a column of times is written in. A date beside those times begins at midnight there."""

import datetime
import math
import zoneinfo

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.times import time_zone
from partitioning.tables.table import Table
from partitioning.tables.types import is_text

_MOST_ROWS = 1 << 21  # of text that are looked at, shared among some files
_MOST_FILES = 16
_DAY_AND_OFFSET = r"^\s*(?P<day>\d{4}-\d\d-\d\d).*:[0-9.]+ ?(?P<hours>[-+]\d\d):?(?P<minutes>\d\d)?\s*$"


def zone_of(table: Table, name: str) -> str | None:
    """Returns the zone of a column of times, or None for UTC and for none."""
    for fragment in table.fragments:
        stored = fragment.type_of(name)
        if pa.types.is_timestamp(stored):
            return None if stored.tz == "UTC" else stored.tz
    written = _days_and_offsets(table, name)
    offsets = {offset for _, offset in written}
    if len(offsets) > 1:
        # Text has offsets and no zone. If they change with summer time, any zone that changes alike will do.
        for zone in sorted(zoneinfo.available_timezones()):
            if all(_has_offset(zone, day, offset) for day, offset in written):
                return zone
    # Of several zones, a day begins first in the easternmost, so no row of that day shows before it.
    return max(offsets, key=_as_span, default=None)


def _days_and_offsets(table: Table, name: str) -> set[tuple[str, str]]:
    """Returns the distinct pairs, such as 2026-01-31 and -05:00, in a sample of a column of text."""
    fragments = table.fragments[:: math.ceil(len(table.fragments) / _MOST_FILES)]
    found = set()
    for fragment in fragments:
        rows = 0
        for batch in fragment.batches([name], 1 << 16):
            cells = batch.columns[name]
            if not is_text(cells.type):
                break
            parts = pc.extract_regex(cells.cast(pa.string()), _DAY_AND_OFFSET).drop_null()
            distinct = pa.Table.from_struct_array(parts).group_by(["day", "hours", "minutes"]).aggregate([])
            found |= {(row["day"], f"{row['hours']}:{row['minutes'] or '00'}") for row in distinct.to_pylist()}
            rows += len(cells)
            if not len(parts) or rows * len(fragments) >= _MOST_ROWS:
                break
    return found


def _as_span(offset: str) -> datetime.timedelta:
    return time_zone(offset).utcoffset(None) or datetime.timedelta()


def _has_offset(zone: str, day: str, offset: str) -> bool:
    """Returns whether a zone's clocks have an offset at the start or at the end of a day."""
    try:
        start = datetime.datetime.fromisoformat(day).replace(tzinfo=time_zone(zone))
    except ValueError:  # reading the times refuses it, with its row
        return True
    return _as_span(offset) in (start.utcoffset(), start.replace(hour=23, minute=59, fold=1).utcoffset())
