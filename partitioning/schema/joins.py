"""Follows references in SQL: to the time of a row, and to the key at the end of several links.

Keys are compared as text, so that 7 matches "7" and not "007", as in a graph.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import InputError
from partitioning.schema.database import Link, explaining
from partitioning.schema.opened import OpenDatabase
from partitioning.schema.sql import Session
from partitioning.tables.fragments import Batch, read_batches
from partitioning.tables.times import read_times
from partitioning.tables.values import read_ids, without_missing_ids

_ROWS_AT_ONCE = 1 << 18
ReadColumns = Callable[[Batch], dict[str, pa.Array]]


class Joins:
    """Loads what a database's tables are asked for into one session. Each method returns the name of a table there."""

    def __init__(self, session: Session, opened: OpenDatabase) -> None:
        self._session = session
        self._opened = opened
        self._database = opened.database
        self._made: dict[object, str] = {}
        self._count = 0

    def rows(
        self, name: str, keys: dict[str, str], others: list[str] | None = None, read: ReadColumns | None = None
    ) -> str:
        """Loads a table's rows, with their number as "#row", and with any time as "#time".

        Args:
            name: The table.
            keys: The columns of keys to load, by the names that they are to have.
            others: More columns of the table, for `read`.
            read: Turns a batch into more columns to load.
        """
        entry = self._database.tables[name]
        if entry.time_from:
            keys = keys | {"#clock": entry.time_from}
        loaded = self._new_name()
        self._session.load(loaded, self._pieces(name, keys, others or [], read))
        if not entry.time_from:
            return loaded
        times = self.first_times(entry.references[entry.time_from])
        joined = f'{loaded} own LEFT JOIN {times} parent ON own."#clock" = parent.key'
        return self._create(f'SELECT own.*, parent.time AS "#time" FROM {joined}')

    def first_times(self, name: str) -> str:
        """Makes `key` and `time`, from which each row of a table exists. Without times, that is minus infinity."""
        if name not in self._made:
            entry = self._database.tables[name]
            assert entry.key
            rows = self.rows(name, {"key": entry.key})
            time = '"#time"' if entry.timed else "'-inf'::DOUBLE"
            self._made[name] = self._create(f"SELECT key, min({time}) AS time FROM {rows} GROUP BY key")
        return self._made[name]

    def ends(self, way: list[Link]) -> str:
        """Makes `key`, of the first link's table, and `target`, the key that the last link leads to from there.

        Its `time` is from when all rows on that way exist. Before that, nobody knew where the key leads.
        """
        if tuple(way) not in self._made:
            ends = self._one_link(way[0])
            if len(way) > 1:
                rest = self.ends(way[1:])
                selected = "a.key, b.target, greatest(a.time, b.time) AS time"
                ends = self._create(f"SELECT {selected} FROM {ends} a JOIN {rest} b ON a.target = b.key")
            self._made[tuple(way)] = ends
        return self._made[tuple(way)]

    def _one_link(self, link: Link) -> str:
        entry = self._database.tables[link.table]
        assert entry.key
        rows = self.rows(link.table, {"key": entry.key, "target": link.column})
        time = '"#time"' if entry.timed else "'-inf'::DOUBLE"
        pairs = self._create(f"SELECT key, target, min({time}) AS time FROM {rows} GROUP BY key, target")
        repeated = self._session.value(
            f"SELECT min(key) FROM (SELECT key FROM {pairs} GROUP BY key HAVING count(*) > 1)"
        )
        if repeated is not None:
            raise InputError(
                f"{entry.where}: the key {repeated!r} has rows with different values in column '{link.column}', so its "
                f"events belong to no one row of '{link.target}'. Keep one row for each key."
            )
        return pairs

    def _pieces(
        self, name: str, keys: dict[str, str], others: list[str], read: ReadColumns | None
    ) -> Iterator[pa.Table]:
        entry = self._database.tables[name]
        table = self._opened.table(name)
        kind = self._opened.time_kind(name) if entry.time_column else None
        names = list(dict.fromkeys([*keys.values(), *others, *filter(None, [entry.time_column])]))
        start = 0
        with explaining(entry.where):
            for batch in read_batches(table.fragments, names, _ROWS_AT_ONCE):
                columns = {"#row": np.arange(start, start + batch.rows)}
                start += batch.rows
                columns |= {alias: self._keys(batch, name, column) for alias, column in keys.items()}
                if entry.time_column and kind:
                    columns["#time"] = read_times(batch, entry.time_column, kind, required=True)
                yield pa.table(columns | (read(batch) if read else {}))

    def _keys(self, batch: Batch, name: str, column: str) -> pa.Array:
        """A word such as NULL is no key, unless a table lists it."""
        entry = self._database.tables[name]
        keys = read_ids(batch, column, required=column == entry.key).cast(pa.large_string())
        if column not in entry.references or self._database.tables[entry.references[column]].url:
            return keys
        return pc.if_else(pc.is_in(keys, without_missing_ids(pc.unique(keys))), keys, None)

    def _new_name(self) -> str:
        self._count += 1
        return f"loaded_{self._count}"

    def _create(self, query: str) -> str:
        name = self._new_name()
        self._session.run(f"CREATE TABLE {name} AS {query}")
        return name
