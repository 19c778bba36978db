"""Reads columns of times: timestamps, dates, numbers, and text in ISO 8601."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.time_units import DAY
from partitioning.formats.times import TimeKind, Timeline, utc_offset
from partitioning.tables.cells import convert, first_unfit
from partitioning.tables.fragments import Batch
from partitioning.tables.placeholders import placeholder_dates, placeholder_numbers, placeholder_times
from partitioning.tables.types import PER_SECOND, is_number, is_text, plain

_PARSED_AS: dict[TimeKind, pa.DataType] = {
    "date": pa.date32(),
    "local": pa.timestamp("us"),
    "zoned": pa.timestamp("us", "UTC"),
    "number": pa.float64(),
}


def kind_of_type(kind: pa.DataType) -> TimeKind | None:
    """Returns the kind of time that an Arrow type can hold. Text has none until its cells are seen."""
    if pa.types.is_timestamp(kind):
        return "zoned" if kind.tz else "local"
    if pa.types.is_date(kind):
        return "date"
    return "number" if is_number(kind) and kind != pa.bool_() else None


def kind_of_text(cells: pa.Array) -> TimeKind | None:
    """Returns the kind of time that all of some cells spell, if there is one."""
    for kind in _PARSED_AS:
        with contextlib.suppress(pa.ArrowInvalid):
            if _parsed(cells, kind).null_count < len(cells):
                return kind
    return None


def time_type(kind: TimeKind, zone: str | None) -> pa.DataType:
    """Returns the Arrow type in which we write times of some kind."""
    return pa.timestamp("us", zone) if kind == "zoned" and zone else _PARSED_AS[kind]


def times_as(times: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Converts times as a graph stores them to a `time_type`. NaN becomes null."""
    missing = np.isnan(times)
    if kind == pa.float64():
        return pa.array(times, mask=missing)
    microseconds = (np.where(missing, 0, times) * 1e6).round().astype(np.int64)
    return pa.array(microseconds, pa.timestamp("us", getattr(kind, "tz", None)), mask=missing).cast(kind, safe=False)


def utc_offsets(zone: str | None, times: np.ndarray) -> np.ndarray:
    """Returns the seconds by which the clocks of a zone are ahead of UTC at each of some times."""
    hours, hour_of_row = np.unique(times // 3600, return_inverse=True)
    offsets: np.ndarray = np.array([utc_offset(zone, 3600 * hour) for hour in hours.tolist()])[hour_of_row]
    return offsets


def _parsed(cells: pa.Array, kind: TimeKind) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    cells = pc.if_else(pc.is_in(cells, pa.array(["", "NaT"])), None, cells)
    if kind in ("local", "zoned"):  # digits past the microsecond, and the zone as BigQuery and Snowflake write it
        cells = pc.replace_substring_regex(cells, r"(\.[0-9]{6})[0-9]+", r"\1")
        cells = pc.replace_substring_regex(cells, r" ?UTC$", "Z")
        cells = pc.replace_substring_regex(cells, r" ([-+][0-9:]+)$", r"\1")
    return convert(cells, _PARSED_AS[kind])


def read_times(batch: Batch, name: str, kind: TimeKind, required: bool) -> np.ndarray:
    """Returns a column as a graph stores times. A null or a placeholder is refused if `required`, or else NaN."""
    column = batch.columns[name]
    column = column.cast(plain(column.type))
    if is_text(column.type):
        column = _parsed_or_refused(batch, name, column, kind)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(column.type):
        ticks = column.cast(pa.int64()).fill_null(0).to_numpy()
        unit = PER_SECOND[column.type.unit]
        times = ticks // max(unit // 10**6, 1) / min(unit, 10**6)  # one rounding, so that all units agree
        times[column.is_null().to_numpy(zero_copy_only=False)] = np.nan
    else:
        times = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if not required:
        return np.where(placeholder_dates(times), np.nan, times)
    if not np.isfinite(times).all():
        raise batch.refuse(
            int(np.isfinite(times).argmin()),
            f"the time in column '{name}' is missing. Fill it or drop the row, since a guess could show the future.",
        )
    _refuse_placeholders(batch, name, kind, times)
    return np.asarray(times)


def _refuse_placeholders(batch: Batch, name: str, kind: TimeKind, times: np.ndarray) -> None:
    found = placeholder_numbers(times) if kind == "number" else placeholder_times(times)
    if not found.any():
        return
    row = int(found.argmax())
    shown = Timeline(kind, 0, 0).show(times[row])
    if kind != "number" and found.all() and abs(times[row]) < 31 * DAY:
        advice = "So do all rows near it: they were probably converted from numbers with the wrong unit. Convert again."
    else:
        advice = "That stands for a missing time. Fill it or drop the row, since a guess could show the future."
    raise batch.refuse(row, f"column '{name}' holds the time {shown}. {advice}")


def _parsed_or_refused(batch: Batch, name: str, cells: pa.Array, kind: TimeKind) -> pa.Array:
    if kind == "date":
        kind = "local"  # later rows may have a time of day
    try:
        return _parsed(cells, kind)
    except pa.ArrowInvalid:
        row = first_unfit(cells, lambda first_cells: _parsed(first_cells, kind))
        raise batch.refuse(
            row,
            f"column '{name}' holds {cells[row].as_py()!r}, which is not a time in the format of its first row. Write "
            "all in ISO 8601, as 2026-01-31 14:05:00, and either all with a time zone or none.",
        ) from None


def read_timestamps(batch: Batch, columns: dict[str, TimeKind]) -> np.ndarray:
    """Returns some timestamp features as [rows, columns]."""
    return np.stack([read_times(batch, name, kind, required=False) for name, kind in columns.items()], 1)


def extremes(times: np.ndarray) -> list[float]:
    """Returns the earliest and the latest time, or nothing if all are missing."""
    known = times[~np.isnan(times)]
    return [float(known.min()), float(known.max())] if len(known) else []
