"""Reads Parquet files as fragments, one for each row group."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.io import InputError
from partitioning.io.storage import reading_parquet
from partitioning.tables.arrays import plain_values
from partitioning.tables.cells import CellStats, convert, first_unfit
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import Fragment, ReadOptions
from partitioning.tables.types import CATEGORY, UNNAMED_INDEX, has_mark, is_id, is_text, marked, may_be_id, plain

ALL_COLUMNS = b"sagepipe.columns"  # in the metadata of a saved data frame, whose unused columns are not stored
INDEX = "index"  # our name for a RangeIndex of pandas that has none
STORED_INDEX = "__index_level_0__"  # pandas' name for any other
_FIX = "Write it again, or move it out of the table's folder."
_SAMPLED_ROWS = 1000


@dataclass(frozen=True, kw_only=True)
class ParquetFragment(Fragment):
    """Consecutive row groups of one Parquet file."""

    groups: tuple[int, ...]
    sources: dict[str, str]  # for each column that the file has, its name in there
    start: int = 0  # of its first group, among all the file's rows

    def joined(self, following: Fragment) -> Fragment | None:
        if following.file != self.file or not isinstance(following, ParquetFragment):
            return None
        if following.groups[0] != self.groups[-1] + 1:  # all the rows between them are deleted
            return None
        return replace(self, groups=self.groups + following.groups, rows=self.rows + following.rows)

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        sources, at = {name: self.sources[name] for name in names if name in self.sources}, self.start
        deleted = self.file.deleted
        constants = self.file.snapshot_entry.constants if self.file.snapshot_entry else {}
        absent = [name for name in names if name not in sources]
        with reading_parquet(self.file.url, _FIX) as file:
            for batch in file.iter_batches(rows, self.groups, list(sources.values()), use_threads=False):
                gone = deleted[slice(*np.searchsorted(deleted, [at, at + len(batch)]))] - at
                count, at = len(batch) - len(gone), at + len(batch)
                if len(gone) and sources:
                    batch = batch.take(np.delete(np.arange(len(batch)), gone))
                columns = {name: batch[source] for name, source in sources.items()}
                columns |= {name: pa.repeat(constants[name], count) for name in absent if name in constants}
                yield count, {name: self._as_declared(name, column) for name, column in columns.items()}

    def _as_declared(self, name: str, column: pa.Array) -> pa.Array:
        """Converts a column to its type in the table: times may gain their zone, and ids in text become integers."""
        column = plain_values(column)
        kind = plain(self.schema.field(name).type)
        if column.type == kind:
            return column
        if not is_text(column.type):
            return column.cast(kind)
        try:
            return convert(column, kind)
        except pa.ArrowInvalid:
            raise InputError(
                f"{self.file.url}: column '{name}' has the id {column[first_unfit(column, kind)].as_py()!r} among ids "
                "that are spelt as 7.0 is. Write those as integers, without the .0."
            ) from None


def parquet_fragments(table_file: TableFile, options: ReadOptions) -> list[Fragment]:
    """Reads a file's footer, and returns a fragment for each row group. A pandas index counts as a column."""
    with reading_parquet(table_file.url, _FIX) as file:
        stored_schema = file.schema_arrow
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        sources = dict(zip(stored_schema.names, stored_schema.names, strict=True))
        metadata = stored_schema.metadata or {}
        if table_file.snapshot_entry:
            schema, sources = table_file.snapshot_entry.applied_to(stored_schema)
        elif ALL_COLUMNS in metadata:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[ALL_COLUMNS])))
        else:
            schema = _with_marks(_with_zones(stored_schema, file))
        if options.local_times:
            int96 = _int96_columns(file)
            schema = _without_zones(schema, {name for name, source in sources.items() if source in int96})
        schema, counted = _with_range_index(schema, sum(sizes))
        aliases = _index_as_id(schema, options, file)
    whole = ParquetFragment(
        file=table_file,
        schema=schema.remove_metadata(),
        rows=0,
        skipped={"deleted": len(table_file.deleted)} if len(table_file.deleted) else {},
        groups=(),
        sources=sources,
        counted=counted,
        aliases=aliases,
        unsaved=frozenset(schema.names) - sources.keys() if ALL_COLUMNS in metadata else frozenset(),
    )
    starts = np.cumsum([0, *sizes])
    starts, firsts = starts.tolist(), (starts - np.searchsorted(table_file.deleted, starts)).tolist()
    return [
        replace(whole, groups=(n,), start=starts[n], first_row=firsts[n], rows=firsts[n + 1] - firsts[n])
        for n in range(len(sizes))
    ] or [whole]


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
    written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(recorded))) if recorded else None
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


def _with_range_index(schema: pa.Schema, rows: int) -> tuple[pa.Schema, tuple[str, int, int] | None]:
    """Adds a column for a RangeIndex, of which pandas stores only the name, start and step, and returns those too."""
    index: Any = ((schema.pandas_metadata or {}).get("index_columns") or [None])[0]
    if not isinstance(index, dict) or len(range(index["start"], index["stop"], index["step"])) != rows:
        return schema, None
    field = pa.field(str(index["name"] or INDEX), pa.int64())
    if field.name in schema.names:
        return schema, None
    schema = schema.append(field if index["name"] else marked(field, UNNAMED_INDEX))
    return schema, (field.name, index["start"], index["step"])


def _index_as_id(schema: pa.Schema, options: ReadOptions, file: pq.ParquetFile) -> dict[str, str]:
    """Returns the alias `id` for an index without a name, if no other column could be the id.

    Every pandas table has an index, and most often it only counts the rows.
    """
    indexes = [field.name for field in schema if has_mark(field, UNNAMED_INDEX)]
    if not options.index_may_be_id or not indexes or "id" in map(str.casefold, schema.names):
        return {}
    others = [field for field in schema if field.name not in indexes and field.name.casefold() not in options.names]
    if any(is_id(plain(field.type)) or _is_binary(field.type) for field in others):
        return {}
    stored = set(file.schema_arrow.names)
    floats = [field.name for field in others if may_be_id(plain(field.type)) and field.name in stored]
    first_rows = next(file.iter_batches(_SAMPLED_ROWS, columns=floats, use_threads=False), None) if floats else None
    if first_rows and any(map(are_distinct_integers, first_rows.columns)):
        return {}
    return {"id": indexes[0]}


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind))


def are_distinct_integers(numbers: pa.Array) -> bool:
    """Returns whether some floats could be ids."""
    values = plain_values(numbers).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    values = values[~np.isnan(values)]
    return bool(len(values) and (values == values.round()).all() and len(np.unique(values)) > len(values) / 2)


def with_integer_ids(fragments: list[Fragment], options: ReadOptions) -> list[Fragment]:
    """Types as integers the columns of text whose ids are spelt as 17850.0 is, as `astype(str)` leaves them."""
    first = fragments[0]
    for wanted in dict.fromkeys([*options.id_columns, *options.verbatim]):
        name = first.find(wanted)
        if not name or not is_text(plain(first.schema.field(name).type)) or not first.rows:
            continue
        if not isinstance(first, ParquetFragment) or name not in first.sources:
            continue
        stats = CellStats().of(next(first.batches([name], _SAMPLED_ROWS)).columns[name].cast(pa.string()))
        if stats.as_float and stats.integral:
            fragments = [_retyped(fragment, fragment.find(wanted), pa.int64()) for fragment in fragments]
    return fragments


def _retyped(fragment: Fragment, name: str | None, kind: pa.DataType) -> Fragment:
    if name is None or not is_text(plain(fragment.schema.field(name).type)):
        return fragment
    return replace(fragment, schema=fragment.schema.set(fragment.schema.get_field_index(name), pa.field(name, kind)))
