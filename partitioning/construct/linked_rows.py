"""Turns new rows of a database's tables into the rows of its graph's node types and relations.

It adds the columns that `partitioning/schema/added.py` adds to whole tables. A reference is followed among the new rows
first, and then in the stored graph.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import TIME
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.lookup import ResidentGraph
from partitioning.formats.manifest import TableSchema
from partitioning.formats.times import TimeKind
from partitioning.io import InputError, listed
from partitioning.schema.as_graph import ROW_ID, TIME_FROM, shortcut_column
from partitioning.schema.row_ids import content_hashes, row_ids
from partitioning.tables.fragments import Batch, Origin
from partitioning.tables.ids import as_json, ids_in_frame
from partitioning.tables.times import kind_of_text, kind_of_type, read_times, time_type, times_as
from partitioning.tables.types import is_text

Frames = Mapping[str, pa.Table]


class _Link(NamedTuple):
    """A column of one table that holds the keys of another."""

    column: str
    target: str
    relation: str


def table_names(schema: TableSchema) -> tuple[list[str], list[str]]:
    """Returns the names under which rows are given: those for `nodes`, and those for `edges`."""
    relations = [relation.entry or name for name, relation in schema.relations.items()]
    of_databases = {nodes.entry for nodes in schema.node_types.values()}
    return list(schema.node_types), [name for name in dict.fromkeys(relations) if name not in of_databases]


def with_links(stored: ResidentGraph, nodes: Frames, edges: Frames) -> tuple[Frames, Frames]:
    """Takes frames by `table_names`, and returns them by node type and by relation. Only a database's change."""
    schema = stored.graph.manifest
    if not any(relation.entry for relation in schema.relations.values()):
        return nodes, edges
    database = _NewRows(stored, {name: frame for name, frame in {**nodes, **edges}.items() if len(frame)})
    frames = {name: database.extended(name) for name in database.frames}
    by_relation = {name: frames[table.entry] for name, table in schema.relations.items() if table.entry in frames}
    return {name: frame for name, frame in frames.items() if name in schema.node_types}, by_relation


def own_columns(schema: TableSchema, name: str, of_nodes: bool) -> list[str]:
    """Returns the columns that the rows of one of the `table_names` must have."""
    links = _links(schema, name)
    columns: list[str | None] = []
    if of_nodes:
        tables = schema.node_types[name].tables
        columns += [tables.id_column, *(link.column for link in links), tables.node_time_column]
        columns += [*(tables.feature_columns or ()), *tables.categorical_columns, *tables.text_columns]
    else:
        tables = schema.relations[links[0].relation if links else name].tables
        columns += [tables.src_column, tables.dst_column, tables.time_column, tables.weight_column]
        columns += [*tables.edge_feature_columns, *tables.edge_categorical_columns, *tables.edge_text_columns]
    added = {ROW_ID, *(TIME_FROM + link.column for link in links)}
    return [column for column in dict.fromkeys(columns) if column and column not in added]


def _links(schema: TableSchema, name: str) -> list[_Link]:
    """Returns the references of a database's table, without the shortcuts that the graph adds."""
    relations = {key: relation.tables for key, relation in schema.relations.items() if relation.entry == name}
    columns = {column for tables in relations.values() for column in (tables.src_column, tables.dst_column)}
    links = []
    for key, tables in relations.items():
        if any(tables.dst_column == shortcut_column(str(tables.dst_type), column) for column in columns):
            continue
        if name not in schema.node_types:
            links.append(_Link(tables.src_column, str(tables.src_type), key))
        links.append(_Link(tables.dst_column, str(tables.dst_type), key))
    return links


class _NewRows:
    """Some new rows of a database, over its stored graph. Keys are compared as text."""

    def __init__(self, stored: ResidentGraph, frames: dict[str, pa.Table]) -> None:
        self.frames = frames
        self._stored = stored
        self._schema = stored.graph.manifest
        self._first_times: dict[str, dict[str | None, float]] = {}
        self._targets: dict[_Link, dict[str | None, str | None]] = {}

    def extended(self, name: str) -> pa.Table:
        """Returns a table's frame with the added columns."""
        frame = self.frames[name]
        relations = [relation.tables for relation in self._schema.relations.values() if relation.entry == name]
        is_node_type = name in self._schema.node_types
        added: dict[str, Any] = {}
        if is_node_type and any(tables.src_column == ROW_ID for tables in relations):
            added[ROW_ID] = self._own_ids(name)
        if is_node_type:
            self._refuse_changed_links(name)
        time_column = self._time_column(name)
        if time_column and time_column.startswith(TIME_FROM):
            added[time_column] = self._as_times(self._times(name))
        for link in self._links(name):
            for tables in relations:
                if tables.dst_column == shortcut_column(str(tables.dst_type), link.column):
                    ends, known_from = self._follow(name, link, str(tables.dst_type))
                    added[tables.dst_column] = pa.array(ends, pa.string())
                    if tables.time_column == TIME_FROM + tables.dst_column:
                        added[tables.time_column] = self._as_times(np.maximum(known_from, self._times(name)))
        for column, values in added.items():
            if column not in frame.column_names:
                frame = frame.append_column(column, values)
        return frame

    def _links(self, name: str) -> list[_Link]:
        return _links(self._schema, name)

    def _time_column(self, name: str) -> str | None:
        if name in self._schema.node_types:
            return self._schema.node_types[name].tables.node_time_column
        return self._schema.relations[self._links(name)[0].relation].tables.time_column

    def _where(self, name: str) -> str:
        return f"nodes.{name}" if name in self._schema.node_types else f"edges.{name}"

    def _column(self, name: str, column: str) -> str:
        """Returns a column's name as the frame spells it."""
        names = self.frames[name].column_names
        for own_name in names:
            if own_name.casefold() == column.casefold():
                return str(own_name)
        raise InputError(f"{self._where(name)} has no column '{column}'. It has: {listed(names)}.")

    def _batch(self, name: str, columns: list[str]) -> Batch:
        frame = self.frames[name]
        values = {column: frame[self._column(name, column)].combine_chunks() for column in columns}
        return Batch([Origin(self._where(name), 0, len(frame))], values)

    def _keys(self, name: str, column: str) -> list[str | None]:
        keys = ids_in_frame(self.frames[name], self._column(name, column), self._where(name))
        return list(keys.cast(pa.string()).to_pylist())

    def _own_keys(self, name: str) -> list[str | None]:
        return self._keys(name, self._schema.node_types[name].tables.id_column)

    def _own_ids(self, name: str) -> pa.Array:
        """Returns the rows' keys, or for a table without any, the ids that their content gives them."""
        tables = self._schema.node_types[name].tables
        if tables.id_column != ROW_ID:
            return pa.array(self._own_keys(name), pa.string())
        references = [link.column for link in self._links(name)]
        columns = sorted({*references, *(tables.feature_columns or ()), *tables.categorical_columns})
        columns = sorted({*columns, *tables.text_columns})
        time_column = tables.node_time_column
        times = self._times(name) if time_column and not time_column.startswith(TIME_FROM) else None
        hashes = content_hashes(self._batch(name, columns), columns, references, times)
        ids: list[int] = []
        occurrences: dict[int, int] = {}
        for row_hash in hashes.tolist():
            is_taken = True
            while is_taken:  # by an equal row, of the graph or of this frame
                occurrences[row_hash] = occurrences.get(row_hash, 0) + 1
                row_id = row_ids(np.array([row_hash], np.uint64), np.array([occurrences[row_hash]]))
                is_taken = bool(self._stored.locate(name, hash_ids(pa.array(row_id)))[1][0])
            ids.append(int(row_id[0]))
        return pa.array(ids, pa.int64())

    def _times(self, name: str) -> np.ndarray:
        """Returns the time of each row of a table that has times."""
        column = str(self._time_column(name))
        for link in self._links(name):
            if column == TIME_FROM + link.column:
                keys = self._keys(name, link.column)
                times = np.array([self._first_time(link.target, key) for key in keys])
                if np.isinf(times).any():
                    raise InputError(
                        f"{self._where(name)} takes its time from column '{link.column}', whose value "
                        f"{keys[int(np.isinf(times).argmax())]!r} names no row of '{link.target}'. Send that row too."
                    )
                return times
        batch = self._batch(name, [column])
        cells = batch.columns[column]
        kind = kind_of_text(cells) if is_text(cells.type) else kind_of_type(cells.type)
        if pa.types.is_nested(cells.type) or pa.types.is_boolean(cells.type):
            raise InputError(f"{self._where(name)}: column '{column}' must hold times, and it holds {cells.type}.")
        return read_times(batch, column, kind or self._kind, required=True)

    @property
    def _kind(self) -> TimeKind:
        assert self._schema.timeline
        return self._schema.timeline.kind

    def _as_times(self, times: np.ndarray) -> pa.Array:
        return times_as(times, time_type(self._kind, None))

    def _node(self, name: str, key: str | None) -> np.ndarray:
        """Returns the stored node that has a key, or none."""
        if key is None:
            return np.empty(0, np.int64)
        nodes, is_found = self._stored.locate(name, hash_ids(pa.array([key])))
        found: np.ndarray = nodes[is_found]
        return found

    def _first_time(self, name: str, key: str | None) -> float:
        """Returns the time from which a row exists: minus infinity without times, and infinity if there is none."""
        if not self._schema.node_types[name].versioned:
            return -np.inf
        if name not in self._first_times:
            self._first_times[name] = {}
            rows = zip(self._own_keys(name), self._times(name), strict=True) if name in self.frames else ()
            for own_key, time in sorted(rows, key=lambda row: -row[1]):
                self._first_times[name][own_key] = time
        first = self._first_times[name].get(key, np.inf)
        for versions in self._stored.node_rows(name, self._node(name, key)):
            times = versions[TIME].to_numpy()
            first = times[times > -np.inf].min(initial=first)
        return float(first)

    def _stored_target(self, name: str, key: str | None, link: _Link) -> str | None:
        _, reverse = self._schema.relations[link.relation].edge_types(link.relation)
        targets = self._stored.in_edges(reverse, self._node(name, key)).src
        return str(as_json(self._stored.ids[link.target][targets[-1]])) if len(targets) else None

    def _target(self, name: str, key: str | None, link: _Link) -> str | None:
        """Returns the key that one row refers to."""
        if link not in self._targets and name in self.frames:
            self._targets[link] = dict(zip(self._own_keys(name), self._keys(name, link.column), strict=True))
        if key in self._targets.get(link, {}):
            return self._targets[link][key]
        return self._stored_target(name, key, link)

    def _follow(self, name: str, first_link: _Link, end: str) -> tuple[list[str | None], np.ndarray]:
        """Returns the key in the table `end` that each row leads to, and from when all rows on that way exist."""
        ways: dict[str, list[tuple[str, _Link]]] = {first_link.target: []}
        while end not in ways:  # the schema has made sure that there is one shortest way
            for table, way in list(ways.items()):
                for link in self._links(table):
                    ways.setdefault(link.target, [*way, (table, link)])
        keys = self._keys(name, first_link.column)
        found: dict[str | None, tuple[str | None, float]] = {}
        for start in set(keys):
            key = start
            known_from = -np.inf
            for table, link in ways[end]:
                time = self._first_time(table, key)
                known_from = max(known_from, time) if time < np.inf else known_from
                key = self._target(table, key, link)
            found[start] = key, known_from
        return [found[key][0] for key in keys], np.array([found[key][1] for key in keys])

    def _refuse_changed_links(self, name: str) -> None:
        """Rows are laid over the graph, which cannot take a stored link away, or change the rows that follow it."""
        nodes = self._schema.node_types[name]
        if nodes.tables.id_column == ROW_ID or not self._links(name):
            return
        keys = self._own_keys(name)
        found = [self._node(name, key) for key in keys]
        times = self._times(name) if nodes.versioned and any(map(len, found)) else None
        for row, (key, node) in enumerate(zip(keys, found, strict=True)):
            if not len(node):
                continue
            if times is not None and times[row] <= self._last_stored_time(name, node):
                raise InputError(
                    f"{self._where(name)}: the graph already has the row {key!r}, and it would count twice. Leave it "
                    "out. A request cannot correct such a row: the next night does."
                )
            for link in self._links(name):
                before = self._stored_target(name, key, link)
                target = self._target(name, key, link)
                if before != target:
                    raise InputError(
                        f"{self._where(name)}: the row {key!r} has {target!r} in column '{link.column}', and the graph "
                        f"has {before!r}. A request cannot change a reference: the next night does."
                    )

    def _last_stored_time(self, name: str, node: np.ndarray) -> float:
        return max(float(versions[TIME].to_numpy().max()) for versions in self._stored.node_rows(name, node))
