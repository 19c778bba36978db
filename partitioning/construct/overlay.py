"""A graph that is never written: rows in memory, a stored graph, or such rows laid over such a graph.

It reads as the graph that `partition` would make of the joined tables. A node's row replaces the stored one of that id,
or with versions of that id and time. Edges are added to the stored ones, and repeats merge as they do in a table.

Nothing here takes time in proportion to the stored graph, and that graph is never changed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.construct.attributes import attribute_dtype, stored_arrays
from partitioning.construct.edges import HashedEdges
from partitioning.construct.runs import sort_and_merge
from partitioning.formats.graph import ID_HASH, SPLIT, TIME, Edges, NodeSet, category_column
from partitioning.formats.lookup import GraphLookup, Latest
from partitioning.formats.manifest import TableSchema
from partitioning.formats.nodes_in_memory import NodesInMemory
from partitioning.formats.times import visible_before
from partitioning.formats.types import EdgeType, NodeType, RelationSchema
from partitioning.io import InputError
from partitioning.tables.arrays import one_chunk
from partitioning.tables.types import is_text

_NO_NODES = pa.table({ID_HASH: pa.array([], pa.uint64()), "id": pa.array([], pa.int64())})


@dataclass(frozen=True)
class GraphRows:
    """Nodes and edges as a graph stores them, before they are numbered. A type or a relation may have none."""

    schema: TableSchema
    nodes: Mapping[NodeType, pa.Table] = field(default_factory=dict)  # as in a shard, or in a shard of versions
    edges: Mapping[str, HashedEdges] = field(default_factory=dict)  # by relation; each end is a known node


@dataclass(frozen=True)
class Numbering:
    """Numbers the nodes of one type: the new ones are put among the stored ones, in the order of their id hashes."""

    id_hashes: np.ndarray  # of the new nodes, sorted
    next_stored: np.ndarray  # for each of them, the stored node that it comes before

    @cached_property
    def new_nodes(self) -> np.ndarray:
        nodes: np.ndarray = self.next_stored + np.arange(len(self.next_stored))
        return nodes

    def from_stored(self, stored_nodes: np.ndarray) -> np.ndarray:
        nodes: np.ndarray = stored_nodes + np.searchsorted(self.next_stored, stored_nodes, "right")
        return nodes

    def to_stored(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stored numbers of those of some nodes that are stored, and a mask that picks those nodes."""
        if not len(self.id_hashes):
            return nodes, np.ones(len(nodes), bool)
        new_before = np.searchsorted(self.new_nodes, nodes)
        is_stored = new_before == np.searchsorted(self.new_nodes, nodes, "right")
        return (nodes - new_before)[is_stored], is_stored


class Overlay:
    """Reads a graph node by node. Every argument `nodes` is sorted and distinct, in the numbers that `find` gives.

    Args:
        stored: A stored graph. Without `rows`, nodes keep its numbers.
        rows: Nodes and edges in memory. Without `stored`, they are the whole graph.

    Attributes:
        numberings: For each node type, how its numbers differ from the stored graph's.
        own_nodes: For each node type that has rows in memory, the node of each of those.
        own_edges: For each edge type, the edges in memory.
    """

    def __init__(self, stored: GraphLookup | None = None, rows: GraphRows | None = None) -> None:
        if rows is None:
            assert stored
            rows = GraphRows(stored.graph.manifest)
        self.schema = stored.graph.manifest if stored else rows.schema
        self._stored = stored
        self._node_rows = rows.nodes
        self.numberings = {node_type: self._number_nodes(node_type) for node_type in self.schema.node_types}
        self.own_nodes = {name: self.find(name, table[ID_HASH].to_numpy()) for name, table in rows.nodes.items()}
        self._relations: dict[EdgeType, RelationSchema] = {}
        self.own_edges: dict[EdgeType, Edges] = {}
        for name, relation in self.schema.relations.items():
            self._add_relation(name, relation, rows.edges.get(name))

    @cached_property
    def delays(self) -> dict[EdgeType, float]:
        """For each edge type that has times, how long after its time an edge becomes visible."""
        timed = {edge_type: relation for edge_type, relation in self._relations.items() if relation.tables.time_column}
        return {edge_type: self.schema.delay_of(relation) for edge_type, relation in timed.items()}

    @property
    def has_rows(self) -> bool:
        """Whether anything is laid over the stored graph."""
        return bool(self.own_nodes) or any(len(edges.dst) for edges in self.own_edges.values())

    def last_own_times(self) -> list[tuple[float, float]]:
        """Returns the last time of each table in memory that has times, with that table's delay."""
        found = []
        for edge_type, delay in self.delays.items():
            if len(self.own_edges[edge_type].dst):
                found.append((float(self.own_edges[edge_type].edata[TIME].max()), delay))
        for node_type, rows in self._node_rows.items():
            if TIME in rows.column_names:
                delay = self.schema.delay_of(self.schema.node_types[node_type])
                found.append((float(rows[TIME].to_numpy().max()), delay))
        return found

    def find(self, node_type: NodeType, id_hashes: np.ndarray) -> np.ndarray:
        """Returns the node that has each id hash, or -1."""
        numbering = self.numberings[node_type]
        stored_nodes, is_stored = self._locate(node_type, id_hashes)
        nodes = np.where(is_stored, numbering.from_stored(stored_nodes), -1)
        places = np.searchsorted(numbering.id_hashes, id_hashes)
        is_new = places < np.searchsorted(numbering.id_hashes, id_hashes, "right")
        nodes[is_new] = numbering.new_nodes[places[is_new]]
        return nodes

    def own_ids(self, node_type: NodeType, nodes: np.ndarray) -> pa.Array:
        """Returns the ids of some of the `own_nodes`, which may come in any order."""
        order = self.own_nodes[node_type].argsort(kind="stable")
        rows = order[self.own_nodes[node_type].searchsorted(nodes, sorter=order)]
        return one_chunk(self._node_rows[node_type]["id"]).take(rows)

    def take_nodes(self, node_type: NodeType, nodes: np.ndarray, time: float | None) -> NodeSet:
        """Returns some nodes as a node set of one shard. Of versions, it has those at `time`, or else the last."""
        schema = self.schema.node_types[node_type]
        is_all_in_memory = node_type in self.own_nodes and np.array_equal(nodes, self.own_nodes[node_type])
        if is_all_in_memory and schema.column_names and not schema.versioned:  # these rows replace any stored ones
            return NodesInMemory.of(node_type, schema, self._node_rows[node_type])
        stored_nodes, is_stored = self.numberings[node_type].to_stored(nodes)
        tables = self._stored.node_rows(node_type, stored_nodes) if self._stored else []
        row_nodes = [nodes[is_stored][_node_of_each_row(tables)]]
        if node_type in self._node_rows:
            own = self._node_rows[node_type]
            own_nodes = self.own_nodes[node_type]
            is_wanted = is_among(own_nodes, nodes)
            row_nodes.append(own_nodes[is_wanted])
            tables = _with_same_types(tables, own.filter(is_wanted), schema.tables.categorical_columns)
        table = pa.concat_tables(tables or [_NO_NODES], promote_options="permissive")
        before = np.inf if time is None else visible_before(time, self.schema.delay_of(schema))
        return NodesInMemory.of(node_type, schema, _last_rows(table, np.concatenate(row_nodes), before))

    def in_edges(self, edge_type: EdgeType, nodes: np.ndarray) -> Edges:
        """Returns all edges that lead to some nodes, sorted by destination and then by time, or else by source."""
        edges, _ = self.latest_in_edges(edge_type, nodes, None)
        return edges

    def latest_in_edges(
        self, edge_type: EdgeType, nodes: np.ndarray, latest: Latest | None
    ) -> tuple[Edges, np.ndarray]:
        """Does the same, but may leave out edges that are older than the `latest`. It counts those for each node."""
        own = self.own_edges[edge_type]
        if len(own.dst):
            own = own.where(is_among(own.dst, nodes))
        num_left_out = np.zeros(len(nodes), np.int64)
        if not self._stored:
            return own.in_time_order(), num_left_out
        of_sources = self.numberings[edge_type[0]]
        of_destinations = self.numberings[edge_type[2]]
        stored_nodes, is_stored = of_destinations.to_stored(nodes)
        found = self._stored.in_edges(edge_type, stored_nodes, latest)
        if latest:
            num_found = found.dst.searchsorted(stored_nodes, "right") - found.dst.searchsorted(stored_nodes)
            num_left_out[is_stored] = self._stored.in_degrees(edge_type, stored_nodes) - num_found
        edata = {name: found.edata[name] for name in own.edata}
        edges = Edges(of_destinations.from_stored(found.dst), of_sources.from_stored(found.src), edata)
        if len(own.dst) and TIME in edata:  # each is an event of its own
            edges = Edges.joined([edges, own]).in_time_order()
        elif len(own.dst):
            edges = _merged(Edges.joined([edges, own]), _record_type(self._relations[edge_type]))
        return edges, num_left_out

    def in_degrees(self, node_type: NodeType, nodes: np.ndarray) -> np.ndarray:
        """Counts the edges that lead to each of some nodes, over all relations without times."""
        stored_nodes, is_stored = self.numberings[node_type].to_stored(nodes)
        total = np.zeros(len(nodes), np.int64)
        for edge_type, own in self.own_edges.items():
            if edge_type[2] != node_type or TIME in own.edata:
                continue
            degrees = np.zeros(len(nodes), np.int64)
            if self._stored:
                degrees[is_stored] = self._stored.in_degrees(edge_type, stored_nodes)
            # An added edge may repeat a stored one, so the nodes that have any are counted afresh.
            is_changed = is_among(nodes, own.dst)
            if is_changed.any():
                _, degrees[is_changed] = np.unique(self.in_edges(edge_type, nodes[is_changed]).dst, return_counts=True)
            total += degrees
        return total

    def _locate(self, node_type: NodeType, id_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._stored:
            return self._stored.locate(node_type, id_hashes)
        return np.zeros(len(id_hashes), np.int64), np.zeros(len(id_hashes), bool)

    def _number_nodes(self, node_type: NodeType) -> Numbering:
        id_hashes = np.unique(self._node_rows.get(node_type, _NO_NODES)[ID_HASH].to_numpy())
        stored_nodes, is_stored = self._locate(node_type, id_hashes)
        return Numbering(id_hashes[~is_stored], stored_nodes[~is_stored])

    def _add_relation(self, name: str, relation: RelationSchema, rows: HashedEdges | None) -> None:
        """Numbers the edges in memory of one relation, for each direction in which messages pass."""
        dtype = _record_type(relation)
        if rows is None:
            rows = HashedEdges(np.empty(0, np.uint64), np.empty(0, np.uint64), np.empty(0, dtype))
        edata = {column: rows.data[column] for column in dtype.names or () if rows.data is not None}
        src = self.find(relation.ends[0], rows.src)
        dst = self.find(relation.ends[1], rows.dst)
        directions = [Edges(dst, src, edata), Edges(src, dst, edata)]
        if relation.undirected:
            directions = [Edges.joined(directions)]
        for edge_type, edges in zip(relation.edge_types(name), directions, strict=False):
            self._relations[edge_type] = relation
            self.own_edges[edge_type] = _merged(edges, dtype)


def is_among(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Does as `np.isin`, several times as fast for a few values."""
    found: np.ndarray = sorted_values.searchsorted(values, "right") > sorted_values.searchsorted(values)
    return found


def _record_type(relation: RelationSchema) -> np.dtype:
    """Returns the type of an edge's attributes. Its split is not among them, since a prediction sees all edges."""
    dtype = attribute_dtype(relation)
    return np.dtype([(name, dtype[name]) for name in dtype.names or () if name != SPLIT])


def _merged(edges: Edges, dtype: np.dtype) -> Edges:
    """Sorts edges and merges their repeats, as `partition` does."""
    records = np.empty(len(edges.dst), dtype)
    for name, values in edges.edata.items():
        records[name] = values
    packed, merged = sort_and_merge(edges.dst << 32 | edges.src, records if dtype.names else None)
    return Edges(packed >> 32, packed & 0xFFFF_FFFF, {} if merged is None else stored_arrays(merged))


def _node_of_each_row(tables: list[pa.Table]) -> np.ndarray:
    """Counts, from 0, the nodes of some tables in which each node's rows are adjacent."""
    id_hashes = np.concatenate([np.empty(0, np.uint64), *(table[ID_HASH].to_numpy() for table in tables)])
    return np.cumsum(np.diff(id_hashes, prepend=id_hashes[:1]) != 0)


def _last_rows(table: pa.Table, nodes: np.ndarray, before: float) -> pa.Table:
    """Returns one row for each of the sorted `nodes` of a table: its last, among those from `before` a time."""
    times = table[TIME].to_numpy() if TIME in table.column_names else np.full(len(table), -np.inf)
    order = np.lexsort((times, nodes))
    order = order[times[order] < before]
    is_last = np.diff(nodes[order], append=-1) != 0
    return table.take(order[is_last])


def _with_same_types(stored: list[pa.Table], own: pa.Table, categories: Iterable[str]) -> list[pa.Table]:
    """Returns the tables, followed by `own`, with one type for their ids and for each categorical column."""
    if not stored:
        return [own]
    for name in categories:
        column = category_column(name)
        own = _with_column(own, column, _categories_as(own[column], stored[0][column].type, name))
    id_type = _common_id_type(stored[0]["id"].type, own["id"])
    return [_with_column(table, "id", table["id"].cast(id_type)) for table in [*stored, own]]


def _categories_as(values: pa.ChunkedArray, stored_type: pa.DataType, name: str) -> pa.ChunkedArray | pa.Array:
    if pa.types.is_list(values.type) == pa.types.is_list(stored_type):
        return values.cast(stored_type)
    if values.null_count == len(values):
        return pa.nulls(len(values), stored_type)
    if pa.types.is_list(values.type):
        raise InputError(f"nodes: column '{name}' holds lists, and the graph's holds one value a row. Convert it.")
    words = values.combine_chunks()
    return pa.ListArray.from_arrays(np.arange(len(words) + 1), words, stored_type, mask=pc.is_null(words))


def _common_id_type(stored_type: pa.DataType, ids: pa.ChunkedArray) -> pa.DataType:
    """Returns the type of the stored ids if that holds the new ones too, and otherwise text."""
    if is_text(ids.type) and not is_text(stored_type):
        return pa.large_string()
    try:
        ids.cast(stored_type)
    except pa.ArrowInvalid:
        return pa.large_string()
    return stored_type


def _with_column(table: pa.Table, name: str, values: pa.ChunkedArray | pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)
