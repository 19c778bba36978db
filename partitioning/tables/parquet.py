"""Reads Parquet files as fragments, one for each row group."""

import base64
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.io.storage import reading_parquet
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import Fragment, ReadOptions, RowCounter
from partitioning.tables.typed import TypedFragment, index_as_id
from partitioning.tables.types import CATEGORY, UNNAMED_INDEX, marked

ALL_COLUMNS = b"sagepipe.columns"  # in the metadata of a saved data frame, whose unused columns are not stored
INDEX = "index"  # our name for a RangeIndex of pandas that has none
STORED_INDEX = "__index_level_0__"  # pandas' name for any other
_FIX = "Write it again, or move it out of the table's folder."


@dataclass(frozen=True, kw_only=True)
class ParquetFragment(TypedFragment):
    """Consecutive row groups of one Parquet file."""

    groups: tuple[int, ...]
    start: int = 0  # of its first group, among all the file's rows

    def joined(self, following: Fragment) -> Fragment | None:
        if following.file != self.file or not isinstance(following, ParquetFragment):
            return None
        if following.groups[0] != self.groups[-1] + 1:  # all the rows between them are deleted
            return None
        return replace(self, groups=self.groups + following.groups, rows=self.rows + following.rows)

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        sources = {name: self.sources[name] for name in names if name in self.sources}
        constants = self.file.snapshot_entry.constants if self.file.snapshot_entry else {}
        constant_names = [name for name in names if name not in sources and name in constants]
        start = self.start
        with reading_parquet(self.file.url, _FIX) as file:
            for batch in file.iter_batches(rows, self.groups, list(sources.values()), use_threads=False):
                deleted = self.file.deleted_between(start, start + len(batch)) - start
                start += len(batch)
                count = len(batch) - len(deleted)
                if len(deleted) and sources:
                    batch = batch.take(np.delete(np.arange(len(batch)), deleted))
                columns = {name: batch[source] for name, source in sources.items()}
                columns |= {name: pa.repeat(constants[name], count) for name in constant_names}
                yield count, {name: self._as_declared(name, column) for name, column in columns.items()}


def parquet_fragments(table_file: TableFile, options: ReadOptions) -> list[Fragment]:
    """Reads a file's footer, and returns a fragment for each row group. A pandas index counts as a column."""
    with reading_parquet(table_file.url, _FIX) as file:
        stored_schema = file.schema_arrow
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        sources = {name: name for name in stored_schema.names}
        metadata = stored_schema.metadata or {}
        if table_file.snapshot_entry:
            schema, sources = table_file.snapshot_entry.applied_to(stored_schema)
        elif ALL_COLUMNS in metadata:
            schema = _decoded_schema(metadata[ALL_COLUMNS])
        else:
            schema = _with_marks(_with_zones(stored_schema, file))
        if options.local_times:
            int96 = _int96_columns(file)
            schema = _without_zones(schema, {name for name, source in sources.items() if source in int96})
        schema, counter = _with_range_index(schema, sum(sizes))
        aliases = index_as_id(schema, options, functools.partial(_first_rows, file))
    no_rows = ParquetFragment(
        file=table_file,
        schema=schema.remove_metadata(),
        rows=0,
        skipped={"deleted": len(table_file.deleted)} if len(table_file.deleted) else {},
        groups=(),
        sources=sources,
        counter=counter,
        aliases=aliases,
        unsaved=frozenset(schema.names) - sources.keys() if ALL_COLUMNS in metadata else frozenset(),
    )
    starts = np.cumsum([0, *sizes])
    first_rows = (starts - np.searchsorted(table_file.deleted, starts)).tolist()  # not counting deleted ones
    fragments: list[Fragment] = []
    for group in range(len(sizes)):
        rows = first_rows[group + 1] - first_rows[group]
        fragments.append(
            replace(no_rows, groups=(group,), start=int(starts[group]), first_row=first_rows[group], rows=rows)
        )
    return fragments or [no_rows]


def _decoded_schema(encoded: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))


def _first_rows(file: pq.ParquetFile, names: list[str], rows: int) -> list[pa.Array]:
    """Reads the start of those of the named columns that the file stores."""
    stored = set(file.schema_arrow.names)
    names = [name for name in names if name in stored]
    if not names:
        return []
    batch = next(file.iter_batches(rows, columns=names, use_threads=False), None)
    return list(batch.columns) if batch else []


def _int96_columns(file: pq.ParquetFile) -> set[str]:
    columns = (file.schema.column(number) for number in range(len(file.schema)))
    return {column.path for column in columns if column.physical_type == "INT96"}


def _without_zones(schema: pa.Schema, names: set[str]) -> pa.Schema:
    for position, field in enumerate(schema):
        if field.name in names and pa.types.is_timestamp(field.type):
            schema = schema.set(position, field.with_type(pa.timestamp(field.type.unit)))
    return schema


def _with_zones(schema: pa.Schema, file: pq.ParquetFile) -> pa.Schema:
    """Gives Spark's INT96 timestamps their time zone, which is UTC, unless their writer recorded another or none."""
    names = _int96_columns(file)
    recorded = (file.metadata.metadata or {}).get(b"ARROW:schema") if names else None
    written = _decoded_schema(recorded) if recorded else None
    for position, field in enumerate(schema):
        if field.name in names and pa.types.is_timestamp(field.type):
            zone = getattr(written.field(position).type, "tz", None) if written else "UTC"
            schema = schema.set(position, field.with_type(pa.timestamp(field.type.unit, zone)))
    return schema


def _with_marks(schema: pa.Schema) -> pa.Schema:
    """Marks the columns that pandas or Polars wrote as categories, and a stored pandas index that has no name."""
    pandas = schema.pandas_metadata or {}
    columns = pandas.get("columns", [])
    categories = {column.get("field_name") for column in columns if column.get("pandas_type") == "categorical"}
    fields = []
    for field in schema:
        if field.name == STORED_INDEX and pandas.get("index_columns") == [STORED_INDEX]:
            field = marked(field, UNNAMED_INDEX)
        elif field.name in categories or pa.types.is_dictionary(field.type):
            field = marked(field, CATEGORY)
        fields.append(field)
    return pa.schema(fields, schema.metadata)


def _with_range_index(schema: pa.Schema, rows: int) -> tuple[pa.Schema, RowCounter | None]:
    """Adds a column for a RangeIndex, of which pandas stores only the name, start and step, and returns those too."""
    indexes = (schema.pandas_metadata or {}).get("index_columns")
    index: Any = indexes[0] if indexes else None
    if not isinstance(index, dict) or len(range(index["start"], index["stop"], index["step"])) != rows:
        return schema, None
    field = pa.field(str(index["name"] or INDEX), pa.int64())
    if field.name in schema.names:
        return schema, None
    schema = schema.append(field if index["name"] else marked(field, UNNAMED_INDEX))
    return schema, RowCounter(field.name, index["start"], index["step"])
