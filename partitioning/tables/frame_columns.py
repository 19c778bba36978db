"""Takes a data frame apart, and converts each column by itself, so that one of an odd type troubles no other."""

import contextlib
import io
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.io import InputError
from partitioning.tables.arrays import plain_values
from partitioning.tables.parquet import INDEX, STORED_INDEX
from partitioning.tables.types import CATEGORY, PERIOD, UNNAMED_INDEX, is_moment, is_number, is_text, marked, plain

_NOT_CONVERTED = (pa.ArrowException, TypeError, ValueError, OverflowError)


@dataclass(frozen=True)
class FrameColumn:
    """One column of a data frame."""

    name: str
    values: Any  # a series of pandas or Polars, or a column of Arrow
    mark: bytes | None = None

    def converted(self, rows: int | None = None) -> tuple[pa.Field, pa.ChunkedArray]:
        """Returns the column, or its first `rows`, in a type that Parquet holds.

        Values of several types, or of one that Parquet lacks, become text as they would in a CSV file.
        """
        values = self.values.iloc[:rows] if _library(self.values) == "pandas" else self.values[:rows]
        mark = self.mark
        if _library(values) == "pandas" and str(values.dtype).startswith("period") and values.dtype != "period[D]":
            mark = mark or PERIOD
        try:
            column = _as_arrow(values)
            if pa.types.is_dictionary(column.type):
                mark = mark or CATEGORY
            column = pa.chunked_array(map(plain_values, column.chunks), plain(column.type))
            if not (is_number(column.type) or is_text(column.type) or is_moment(column.type)):
                pq.write_table(pa.table({"probe": column[:1]}), io.BytesIO())
        except _NOT_CONVERTED:
            column = _as_text(values)
        field = pa.field(self.name, column.type)
        return marked(field, mark) if mark else field, column


def frame_columns(frame: Any, argument: str) -> list[FrameColumn]:
    """Returns the columns of a frame of pandas, Polars, Arrow or DuckDB, and then those of a pandas index."""
    if type(frame).__name__ == "LazyFrame":
        frame = frame.collect()
    if _library(frame) == "pandas" and hasattr(frame, "columns"):
        columns = [FrameColumn(str(name), values) for name, values in frame.items()]
        return columns + _index_columns(frame.index, [column.name for column in columns])
    if _library(frame) == "polars" and hasattr(frame, "columns"):
        return [FrameColumn(series.name, series) for series in frame.get_columns()]
    try:
        table = pa.table(frame)
    except _NOT_CONVERTED as error:
        reason = "; ".join(map(str, error.args))
        raise InputError(f"{argument} must be a data frame whose columns each have one type: {reason}") from None
    return _arrow_columns(table)


def _arrow_columns(table: pa.Table) -> list[FrameColumn]:
    """A table that was made of a pandas frame may have its index in its metadata alone."""
    indexes = (table.schema.pandas_metadata or {}).get("index_columns", [])
    columns = []
    for name, values in zip(table.column_names, table.columns, strict=True):
        columns.append(FrameColumn(name, values, UNNAMED_INDEX if indexes == [name] == [STORED_INDEX] else None))
    for index in indexes:
        numbers = range(index["start"], index["stop"], index["step"]) if isinstance(index, dict) else None
        if numbers is not None and len(numbers) == len(table) and str(index["name"] or INDEX) not in table.column_names:
            values = pa.chunked_array([pa.array(numbers, pa.int64())])
            columns.append(FrameColumn(str(index["name"] or INDEX), values, None if index["name"] else UNNAMED_INDEX))
    return columns


def _index_columns(index: Any, taken: list[str]) -> list[FrameColumn]:
    if index.names == [None]:
        name = INDEX if type(index).__name__ == "RangeIndex" and INDEX not in taken else STORED_INDEX
        return [] if name in taken else [FrameColumn(name, index.to_series(), UNNAMED_INDEX)]
    columns = []
    for level, name in enumerate(index.names):
        if name is not None and str(name) not in taken:
            columns.append(FrameColumn(str(name), index.get_level_values(level).to_series()))
    return columns


def _library(value: Any) -> str:
    """Returns pandas or polars for their frames and series, subclasses included, without importing either."""
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in ("pandas", "polars")), "")


def _as_arrow(values: Any) -> pa.ChunkedArray:
    if _library(values) == "polars":
        if values.dtype.is_object():
            values = pa.array(values.to_list())
        else:
            with contextlib.suppress(*_NOT_CONVERTED):
                return pa.chunked_array(values)
            values = pa.array(values.to_list())  # Arrow has no 128-bit integers
    elif _library(values) == "pandas":
        values = pa.array(_plain_series(values), from_pandas=True)
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def _plain_series(series: Any) -> Any:
    """Replaces the types that pandas alone has: the bins of `pd.cut` by their names, and a period by its start."""
    dtype = str(series.dtype)
    if dtype == "category" and str(series.cat.categories.dtype).startswith(("interval", "period")):
        return series.cat.rename_categories(str)
    if dtype.startswith("interval"):
        return _plain_series(series.astype("category"))
    if dtype.startswith("period"):
        return series.dt.start_time
    if dtype.startswith("Sparse"):
        return series.sparse.to_dense()
    return series


def _as_text(values: Any) -> pa.ChunkedArray:
    if _library(values) == "pandas":
        cells = [None if missing else cell for cell, missing in zip(values, values.isna(), strict=True)]
    else:
        cells = values.to_list() if _library(values) == "polars" else values.to_pylist()
    return pa.chunked_array([[None if cell is None else str(cell) for cell in cells]], pa.large_string())
