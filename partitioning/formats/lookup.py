"""Reads a stored graph node by node, for a process that is asked about a few nodes at a time.

Once the shards are decoded, a call costs only as much as its answer.
"""

import collections
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import ID_HASH, TIME, Edges, EdgeSet, Graph, NodeSet
from partitioning.formats.id_hashes import shard_of
from partitioning.formats.types import EdgeType, NodeType
from partitioning.formats.versions import Versions


class _NodeRows(NamedTuple):
    """The i-th node of some shards has the rows `indptr[i]` up to `indptr[i + 1]`: one, or else all its versions."""

    indptr: np.ndarray
    rows: pa.Table

    @property
    def nbytes(self) -> int:
        return int(self.indptr.nbytes + self.rows.get_total_buffer_size())


class _NeighbourLists(NamedTuple):
    """The i-th node of some shards has the in-edges `indptr[i]` up to `indptr[i + 1]`, in order of any times."""

    indptr: np.ndarray
    src: np.ndarray
    edata: dict[str, np.ndarray]
    last_time: float  # of any of the edges

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in [self.indptr, self.src, *self.edata.values()])


class Latest(NamedTuple):
    """Says that only each node's last so many `edges` from `before` a time are needed."""

    edges: int
    before: float


class GraphLookup:
    """Random access to the nodes and edges of a stored graph. All `nodes` are sorted and distinct.

    Args:
        graph: The opened graph. A shard is decoded when it is first needed.
        memory: The most bytes of decoded shards to keep. Beyond that, the least recently used are dropped.
    """

    def __init__(self, graph: Graph, memory: float) -> None:
        self.graph = graph
        self.name = str(graph.folder)  # for messages
        self._room = memory
        self._kept = collections.OrderedDict[tuple[Any, ...], Any]()
        self._lock = threading.Lock()

    def locate(self, node_type: NodeType, id_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the node that has each id hash, and whether there is one.

        For an unknown hash, the node is the one before which `partition` would put it, if the graph is one cluster.
        """
        node_set = self.graph.node_sets[node_type]
        shards_per_cluster = len(node_set.shards) // node_set.clusters
        shard_in_cluster = shard_of(id_hashes, shards_per_cluster)
        nodes = np.zeros(len(id_hashes), np.int64)
        found = np.zeros(len(id_hashes), bool)
        for first_shard in node_set.shards[::shards_per_cluster]:
            for shard in np.unique(first_shard + shard_in_cluster[~found]).tolist():
                asked = np.flatnonzero(~found & (first_shard + shard_in_cluster == shard))
                stored = self._keep(_read_id_hashes, node_set, range(shard, shard + 1))
                rows = np.searchsorted(stored, id_hashes[asked])
                nodes[asked] = node_set.offsets[shard] + rows
                found[asked] = np.searchsorted(stored, id_hashes[asked], "right") > rows
        return nodes, found

    def node_rows(self, node_type: NodeType, nodes: np.ndarray) -> list[pa.Table]:
        """Returns the stored rows of some nodes, in one table or several. A node with versions has all of those."""
        node_set = self.graph.node_sets[node_type]
        tables = []
        for shards, rows in self._by_shards(node_set, nodes):
            decoded = self._keep(_read_nodes, node_set, shards)
            starts = decoded.indptr[rows]
            tables.append(decoded.rows.take(_positions(starts, decoded.indptr[rows + 1] - starts)))
        return tables

    def in_edges(self, edge_type: EdgeType, nodes: np.ndarray, latest: Latest | None = None) -> Edges:
        """Returns the edges that lead to some nodes. With `latest` it may leave out older ones, as a hub has many."""
        edge_set = self.graph.edge_sets[edge_type]
        pieces = []
        for shards, rows in self._by_shards(edge_set.dst, nodes):
            lists = self._keep(_read_edges, edge_set, shards)
            stops = lists.indptr[rows + 1]
            counts = stops - lists.indptr[rows]
            if latest and lists.last_time < latest.before:
                counts = np.minimum(counts, latest.edges)
            positions = _positions(stops - counts, counts)
            dst = np.repeat(rows + edge_set.dst.offsets[shards.start], counts)
            edata = {name: values.take(positions, axis=0) for name, values in lists.edata.items()}
            pieces.append(Edges(dst, lists.src[positions], edata))
        if len(pieces) == 1:
            return pieces[0]
        return Edges.joined([edge_set.empty(), *pieces])

    def in_degrees(self, edge_type: EdgeType, nodes: np.ndarray) -> np.ndarray:
        """Returns how many edges lead to each of some nodes."""
        edge_set = self.graph.edge_sets[edge_type]
        pieces = [np.empty(0, np.int64)]
        for shards, rows in self._by_shards(edge_set.dst, nodes):
            indptr = self._keep(_read_edges, edge_set, shards).indptr
            pieces.append(indptr[rows + 1] - indptr[rows])
        return np.concatenate(pieces)

    def _by_shards(self, node_set: NodeSet, nodes: np.ndarray) -> Iterator[tuple[range, np.ndarray]]:
        """Yields the shards that are decoded together, with the rows in them of some `nodes`."""
        for shard, rows in node_set.by_shard(nodes):
            yield range(shard, shard + 1), rows

    def _keep(self, read: Callable[[Any, range], Any], table: NodeSet | EdgeSet, shards: range) -> Any:
        """Returns `read(table, shards)`, from memory if it is still there."""
        key = (read, table.type, shards)
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
            decoded = read(table, shards)
            self._kept[key] = decoded
            self._room -= decoded.nbytes
            while self._room < 0:
                _, oldest = self._kept.popitem(last=False)
                self._room += oldest.nbytes
            return decoded


class ResidentGraph(GraphLookup):
    """A lookup that decodes the whole graph at once, and never reads its files again.

    Attributes:
        ids: For each node type, the id of each node.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, np.inf)
        self.name = "the graph"
        self.ids: dict[NodeType, pa.Array] = {}
        self._by_hash: dict[NodeType, tuple[np.ndarray, np.ndarray]] = {}
        for node_type, node_set in graph.node_sets.items():
            self._keep(_read_nodes, node_set, node_set.shards)
            self.ids[node_type] = node_set.read_column("id").combine_chunks()
            id_hashes = _read_id_hashes(node_set, node_set.shards)
            order = id_hashes.argsort(kind="stable")
            self._by_hash[node_type] = id_hashes[order], order
        for edge_set in graph.edge_sets.values():
            self._keep(_read_edges, edge_set, edge_set.shards)

    def locate(self, node_type: NodeType, id_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stored, order = self._by_hash[node_type]
        ranks = stored.searchsorted(id_hashes)
        found = stored.take(ranks, mode="clip") == id_hashes
        return np.where(found, order.take(ranks, mode="clip"), ranks), found

    def _by_shards(self, node_set: NodeSet, nodes: np.ndarray) -> Iterator[tuple[range, np.ndarray]]:
        if len(nodes):
            yield node_set.shards, nodes


def _read_id_hashes(node_set: NodeSet, shards: range) -> np.ndarray:
    id_hashes: np.ndarray = node_set.read_column(ID_HASH, shards).to_numpy()
    return id_hashes


def _read_nodes(node_set: NodeSet, shards: range) -> _NodeRows:
    is_versioned = node_set.version_counts is not None
    source = Versions.of(node_set) if is_versioned else node_set
    rows = pa.concat_tables([source.read(shard) for shard in shards], promote_options="permissive")
    rows = rows.combine_chunks()  # taking rows from several chunks would join them every time
    first_rows = np.arange(len(rows))
    if is_versioned:
        first_rows = np.flatnonzero(rows[TIME].to_numpy() == -np.inf)
    return _NodeRows(np.append(first_rows, len(rows)), rows)


def _read_edges(edge_set: EdgeSet, shards: range) -> _NeighbourLists:
    num_edges = sum(edge_set.shard_sizes[shard] for shard in shards)
    _, no_sources, no_edata = edge_set.empty()
    src = np.empty(num_edges, no_sources.dtype)
    edata = {name: np.empty((num_edges, *like.shape[1:]), like.dtype) for name, like in no_edata.items()}
    list_starts = []
    filled = 0
    for shard in shards:
        edges = Edges.joined([edge_set.empty(), *edge_set.read(shard)]).in_time_order()
        span = edge_set.dst.span(shard)
        list_starts.append(filled + np.searchsorted(edges.dst, np.arange(span.start, span.stop, dtype=edges.dst.dtype)))
        places = slice(filled, filled + len(edges.src))
        src[places] = edges.src
        for name, values in edges.edata.items():
            edata[name][places] = values
        filled = places.stop
    last_time = float(edata[TIME].max(initial=-np.inf)) if TIME in edata else np.inf
    return _NeighbourLists(np.concatenate([*list_starts, [num_edges]]), src, edata, last_time)


def _positions(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the ranges from each of `starts` on, one after another."""
    starts_in_result = counts.cumsum() - counts
    positions: np.ndarray = np.arange(counts.sum()) + np.repeat(starts - starts_in_result, counts)
    return positions
