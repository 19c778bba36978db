"""Opens the tables of a database with our own reader, and finds the types of their keys and times."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from partitioning.formats.times import TimeKind
from partitioning.io import Flag, InputError, listed
from partitioning.io.errors import suggestion
from partitioning.schema.database import Database, TableEntry, explaining
from partitioning.tables.columns import row_time_kind
from partitioning.tables.files import TableFile
from partitioning.tables.finding import has_column
from partitioning.tables.fragments import ReadOptions
from partitioning.tables.id_types import IdColumn, common_id_type
from partitioning.tables.table import Table
from partitioning.tables.zones import zone_of


@dataclass(frozen=True)
class OpenDatabase:
    """A database whose tables are opened when first needed, and only once.

    Attributes:
        files: Those of each table, by its URL.
        categories: For each table, the columns whose values are names, even where text spells them as numbers.
        local_times: As in `ReadOptions`.
    """

    database: Database
    files: Mapping[str, list[TableFile]]
    categories: Mapping[str, list[str]] = field(default_factory=dict)
    local_times: bool = False
    _tables: dict[str, Table] = field(default_factory=dict, init=False)

    def table(self, name: str) -> Table:
        """Returns a table that has a path. Refuses one that lacks a column which the schema names."""
        if name not in self._tables:
            entry = self.database.tables[name]
            with explaining(entry.where):
                self._tables[name] = self._open(entry)
        return self._tables[name]

    def _open(self, entry: TableEntry) -> Table:
        assert entry.url
        settings = entry.settings
        options = ReadOptions(
            id_columns=tuple(entry.id_columns[:2]),
            verbatim=(*entry.id_columns[2:], *settings.text_columns, *filter(None, [settings.split_column])),
            others=(*entry.features, *filter(None, [entry.time_column])),
            categories=tuple(self.categories.get(entry.name, ())),
            label=settings.label_column or "",
            header=settings.header,
            separator=settings.separator,
            quoting=settings.quoting,
            local_times=self.local_times,
        )
        table = Table.open(entry.url, self.files[entry.url], options)
        for name in filter(None, [*entry.id_columns, entry.time_column, *entry.features]):
            require_column(table, name)
        if not table.rows:
            raise InputError(f"{table.url} has no rows. Fill it, or take it out of the schema.")
        for name in entry.id_columns:
            flag = Flag("id_column" if name == entry.key else "references")
            common_id_type([IdColumn(table, name, flag)], check_spelling=False)
        return table

    def id_type(self, name: str, column: str) -> pa.DataType:
        """Returns the type of a column of keys."""
        return common_id_type([IdColumn(self.table(name), column, Flag("references"))], check_spelling=False)

    def time_kind(self, name: str) -> TimeKind:
        """Returns the kind of the times of a table's rows."""
        clock = self.database.clock_of(name)
        assert clock.time_column
        table = self.table(clock.name)
        with explaining(clock.where):
            return row_time_kind(table, clock.time_column, Flag("time_column"))

    def zone(self, name: str) -> str | None:
        clock = self.database.clock_of(name)
        assert clock.time_column
        return zone_of(self.table(clock.name), clock.time_column) if self.time_kind(name) == "zoned" else None


def require_column(table: Table, name: str) -> None:
    for fragment in table.fragments:
        if not fragment.find(name):
            names = fragment.schema.names
            where = fragment.file.url if has_column(table, name) else table.url
            raise InputError(f"{where} has no column '{name}'. {suggestion(name, names, f'It has: {listed(names)}.')}")
