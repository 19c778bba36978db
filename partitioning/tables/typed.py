"""Fragments whose columns come with types of their own: those of Parquet, and of an Arrow table in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from partitioning.io import InputError
from partitioning.tables.arrays import one_chunk, plain_values
from partitioning.tables.cells import CellStats, convert, first_unfit
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import Fragment, ReadOptions
from partitioning.tables.types import TEXT_IDS, UNNAMED_INDEX, has_mark, is_binary, is_id, is_text, may_be_id, plain

_SAMPLED_ROWS = 1000


@dataclass(frozen=True, kw_only=True)
class TypedFragment(Fragment):
    """Rows whose source declares each column's type, as text does not."""

    sources: dict[str, str]  # for each column that the source has, its name in there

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
            odd_id = column[first_unfit(column, lambda cells: convert(cells, kind))].as_py()
            raise InputError(
                f"{self.file.url}: column '{name}' has the id {odd_id!r}, but its first ids are integers written with "
                "'.0'. Write those without the '.0'."
            ) from None


@dataclass(frozen=True, kw_only=True)
class MemoryFragment(TypedFragment):
    """A whole Arrow table. Its `file` is only a name for messages."""

    table: pa.Table

    def check_unchanged(self) -> None:
        """An Arrow table cannot change."""

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        present = [name for name in names if name in self.sources]
        for start in range(0, self.rows, rows):
            piece = self.table.slice(start, rows)
            yield len(piece), {name: self._as_declared(name, one_chunk(piece[name])) for name in present}


def memory_fragment(name: str, table: pa.Table, options: ReadOptions) -> MemoryFragment:
    def first_rows(names: list[str], rows: int) -> list[pa.Array]:
        return [one_chunk(column) for column in table.select(names).slice(0, rows).columns]

    return MemoryFragment(
        file=TableFile(name, size=table.nbytes, version="", hive=()),
        schema=table.schema.remove_metadata(),
        rows=len(table),
        aliases=index_as_id(table.schema, options, first_rows),
        sources={column: column for column in table.column_names},
        table=table,
    )


def index_as_id(
    schema: pa.Schema, options: ReadOptions, first_rows: Callable[[list[str], int], list[pa.Array]]
) -> dict[str, str]:
    """Returns the alias `id` for a pandas index without a name, if no other column could be the id.

    Every pandas table has an index, and most often it only counts the rows.

    Args:
        schema: The table's columns, with their marks.
        options: Says whether an index may be the id, and which columns have other roles.
        first_rows: Reads up to some number of rows of the named columns.
    """
    indexes = [field.name for field in schema if has_mark(field, UNNAMED_INDEX)]
    if not options.index_may_be_id or not indexes or "id" in map(str.casefold, schema.names):
        return {}
    taken = options.names
    others = [field for field in schema if field.name not in indexes and field.name.casefold() not in taken]
    if any(is_id(plain(field.type)) or is_binary(field.type) for field in others):
        return {}
    floats = [field.name for field in others if may_be_id(plain(field.type))]
    if any(map(are_distinct_integers, first_rows(floats, _SAMPLED_ROWS))):
        return {}
    return {"id": indexes[0]}


def are_distinct_integers(numbers: pa.Array) -> bool:
    """Returns whether some floats could be ids."""
    values = plain_values(numbers).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    values = values[~np.isnan(values)]
    return bool((values == values.round()).all() and len(np.unique(values)) > len(values) / 2)


def with_integer_ids(fragments: list[Fragment], options: ReadOptions) -> list[Fragment]:
    """Gives an integer type to columns of text with ids such as '17850.0', which pandas' `astype(str)` makes."""
    first = fragments[0]
    if not isinstance(first, TypedFragment) or not first.rows:
        return fragments
    for wanted in dict.fromkeys([*options.id_columns, *options.verbatim]):
        if first.find(wanted) not in first.sources or not first.holds_text(wanted):
            continue
        if has_mark(first.schema.field(first.find(wanted)), TEXT_IDS):
            continue
        cells = next(first.batches([wanted], _SAMPLED_ROWS)).columns[wanted]
        stats = CellStats.of(cells)
        if stats.as_float and stats.integral:
            fragments = [_as_integers(fragment, wanted) for fragment in fragments]
    return fragments


def _as_integers(fragment: Fragment, wanted: str) -> Fragment:
    if not fragment.holds_text(wanted):
        return fragment
    name = fragment.find(wanted)
    position = fragment.schema.get_field_index(name)
    return replace(fragment, schema=fragment.schema.set(position, pa.field(name, pa.int64())))
