"""Adds to a user's table the columns that a graph needs: ids for rows without a key, and what references lead to.

Only those columns are written. All others are still read from the user's own files, which messages therefore name.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.io import Folder, InputError, log
from partitioning.io.storage import SCRATCH
from partitioning.io.tasks import once
from partitioning.schema.as_graph import ROW_ID, shortcut_name, shortcut_time_name, shortcuts, time_name
from partitioning.schema.database import Link, TableEntry
from partitioning.schema.joins import Joins
from partitioning.schema.opened import OpenDatabase
from partitioning.schema.row_ids import content_columns, content_hashes, row_ids
from partitioning.schema.sql import Session, open_session
from partitioning.tables.fragments import AddedColumns, Batch
from partitioning.tables.table import Table
from partitioning.tables.times import read_times, time_type, times_as


@dataclass(frozen=True)
class ExtendedTable:
    """One table of a database, with the columns that it needs."""

    opened: OpenDatabase
    entry: TableEntry

    @property
    def _needs_ids(self) -> bool:
        return not self.entry.key and not self.opened.database.is_relation(self.entry.name)

    @property
    def _ways(self) -> list[list[Link]]:
        return [way for way in shortcuts(self.opened.database).values() if way[0].table == self.entry.name]

    @property
    def _shortcut_times(self) -> dict[int, str]:
        """The columns of the shortcuts that have times of their own, by their number among `_ways`."""
        names = (shortcut_time_name(self.opened.database, way) for way in self._ways)
        return {number: name for number, name in enumerate(names) if name}

    @property
    def _added(self) -> pa.Schema:
        name = self.entry.name
        types = {ROW_ID: pa.int64()} if self._needs_ids else {}
        if self.entry.time_from:
            types[str(time_name(self.entry))] = time_type(self.opened.time_kind(name), self.opened.zone(name))
        for way in self._ways:
            types[shortcut_name(way)] = self.opened.id_type(way[-1].table, way[-1].column)
        for column in self._shortcut_times.values():
            types[column] = time_type(self.opened.time_kind(name), self.opened.zone(name))
        return pa.schema(types)

    def planned(self) -> Table:
        """Returns the table with the added columns still null, which is enough to plan a graph."""
        table = self.opened.table(self.entry.name)
        added = self._added
        fragments = []
        for fragment in table.fragments:
            aliases = {ROW_ID: str(fragment.find(self.entry.key))} if self.entry.key else {}
            fragments.append(replace(fragment, schema=pa.schema([*fragment.schema, *added]), aliases=aliases))
        return replace(table, fragments=fragments)

    def written(self, out: Folder) -> Table:
        """Returns the whole table. Its added columns are in `out`, which all workers see, until the job ends."""
        table = self.planned()
        added = self._added
        if not added.names:
            return table
        file = f"{SCRATCH}/added/{self.entry.name}.parquet"
        timeless = once(out, f"add-columns-to-{self.entry.name}", lambda: self._write(out, file)).result
        required = time_name(self.entry) if self.entry.time_from else None
        fragments = []
        start = 0
        for fragment, dropped in zip(table.fragments, timeless, strict=True):
            columns = AddedColumns(out.url_of(file), tuple(added.names), start, required)
            fragments.append(replace(fragment, added=columns, rows=fragment.rows - dropped))
            start += fragment.rows
        skipped = {"no time": sum(timeless)} if any(timeless) else {}
        return replace(table, fragments=[part for part in fragments if part.rows], skipped=table.skipped | skipped)

    def _write(self, out: Folder, file: str) -> list[int]:
        """Writes the added columns in the order of the table's rows. Returns each fragment's rows without a time."""
        ends = np.cumsum([fragment.rows for fragment in self.opened.table(self.entry.name).fragments])
        timeless = np.zeros(len(ends), np.int64)
        schema = self._added
        with open_session() as session, out.writing(file) as path, pq.ParquetWriter(path, schema) as writer:
            for batch in session.batches(self._query(session)):
                columns: list[Any] = []
                if self._needs_ids:
                    columns.append(row_ids(batch["hash"].to_numpy(), batch["occurrence"].to_numpy()))
                if self.entry.time_from:
                    times = batch["#time"].to_numpy(zero_copy_only=False)
                    columns.append(times_as(times, schema[len(columns)].type))
                    np.add.at(timeless, np.searchsorted(ends, batch["#row"].to_numpy()[np.isnan(times)], "right"), 1)
                columns += [batch[f"end_{number}"] for number in range(len(self._ways))]
                for number, column in self._shortcut_times.items():
                    known = batch[f"known_{number}"].to_numpy(zero_copy_only=False)
                    columns.append(times_as(known, schema.field(column).type))
                writer.write_table(pa.table(columns, schema.names).cast(schema), AddedColumns.ROWS_PER_GROUP)
        return list(timeless.tolist())

    def _query(self, session: Session) -> str:
        entry = self.entry
        joins = Joins(session, self.opened)
        keys = {f"start_{number}": way[0].column for number, way in enumerate(self._ways)}
        selected = ["own.*"]
        if self._needs_ids:
            rows = joins.rows(entry.name, keys, content_columns(entry), self._hashes)
            selected.append('row_number() OVER (PARTITION BY hash ORDER BY "#row") AS occurrence')
        else:
            rows = joins.rows(entry.name, keys)
        if entry.time_from:
            check_timeless(session, rows, entry)
        tables = [f"{rows} own"]
        for number, way in enumerate(self._ways):
            tables.append(f"LEFT JOIN {joins.ends(way[1:])} way_{number} ON start_{number} = way_{number}.key")
            selected.append(f"way_{number}.target AS end_{number}")
            selected.append(f'greatest(own."#time", way_{number}.time) AS known_{number}')
        return f'SELECT {", ".join(selected)} FROM {" ".join(tables)} ORDER BY "#row"'

    def _hashes(self, batch: Batch) -> dict[str, pa.Array]:
        entry = self.entry
        times = None
        if entry.time_column:
            times = read_times(batch, entry.time_column, self.opened.time_kind(entry.name), required=True)
        return {"hash": pa.array(content_hashes(batch, content_columns(entry), entry.references, times))}


def check_timeless(session: Session, rows: str, entry: TableEntry) -> None:
    """Warns of the loaded `rows` to which `time-from` gives no time, or refuses too many that name an unknown key."""
    total = session.value(f"SELECT count(*) FROM {rows}")
    query = f'SELECT count(*), count("#clock"), min("#clock") FROM {rows} WHERE "#time" IS NULL'
    ((timeless, unknown, example),) = session.run(query)
    if not timeless:
        return
    assert entry.time_from
    target = entry.references[entry.time_from]
    found = f"{entry.where}: {timeless:,} of {total:,} rows have no time, since column '{entry.time_from}'"
    found += f" names no row of '{target}' that has one, as with {example!r}." if unknown else " is null."
    if timeless == total:
        raise InputError(f"{found} Check `time-from` and `references`.")
    if unknown / total > entry.settings.max_dangling:
        enough = math.ceil(100 * unknown / total) / 100
        raise InputError(f"{found} Complete that table, or to drop those rows, raise `max-dangling` to {enough}.")
    log.warning("%s They are left out.", found)
