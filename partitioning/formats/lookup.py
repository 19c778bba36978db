"""Reads a stored graph node by node, for a process that is asked about a few nodes at a time.

A shard is decoded when it is first needed, and is then kept. From then on a call costs only as much as its answer.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import ID_HASH, Edges, EdgeSet, Graph, NodeSet
from partitioning.formats.id_hashes import shard_of
from partitioning.formats.types import EdgeType, NodeType
from partitioning.formats.versions import Versions


class _NodeShard(NamedTuple):
    """The i-th node of a shard has the rows `indptr[i]` up to `indptr[i + 1]`: one, or else all its versions."""

    indptr: np.ndarray
    rows: pa.Table

    @property
    def nbytes(self) -> int:
        return int(self.indptr.nbytes + self.rows.get_total_buffer_size())


class _EdgeShard(NamedTuple):
    """The i-th node of a shard has the in-edges `indptr[i]` up to `indptr[i + 1]`."""

    indptr: np.ndarray
    edges: Edges

    @property
    def nbytes(self) -> int:
        arrays = [self.indptr, self.edges.dst, self.edges.src, *self.edges.edata.values()]
        return sum(array.nbytes for array in arrays)


class GraphLookup:
    """Random access to the nodes and edges of a stored graph. All `nodes` are sorted and distinct.

    Args:
        graph: The opened graph.
        memory: The most bytes of decoded shards to keep. Beyond that, the least recently used are dropped.
    """

    def __init__(self, graph: Graph, memory: int) -> None:
        self.graph = graph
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
                stored = self._keep(_read_id_hashes, node_set, shard)
                rows = np.searchsorted(stored, id_hashes[asked])
                nodes[asked] = node_set.offsets[shard] + rows
                found[asked] = np.searchsorted(stored, id_hashes[asked], "right") > rows
        return nodes, found

    def node_rows(self, node_type: NodeType, nodes: np.ndarray) -> list[pa.Table]:
        """Returns the stored rows of some nodes, as a table for each shard. A node with versions has all of those."""
        node_set = self.graph.node_sets[node_type]
        tables = []
        for shard, rows in node_set.by_shard(nodes):
            decoded = self._keep(_read_nodes, node_set, shard)
            tables.append(decoded.rows.take(_positions(decoded.indptr, rows)))
        return tables

    def in_edges(self, edge_type: EdgeType, nodes: np.ndarray) -> Edges:
        """Returns all edges that lead to some nodes."""
        edge_set = self.graph.edge_sets[edge_type]
        pieces = [edge_set.empty()]
        for shard, rows in edge_set.dst.by_shard(nodes):
            decoded = self._keep(_read_edges, edge_set, shard)
            pieces.append(decoded.edges.where(_positions(decoded.indptr, rows)))
        return Edges.joined(pieces)

    def in_degrees(self, edge_type: EdgeType, nodes: np.ndarray) -> np.ndarray:
        """Returns how many edges lead to each of some nodes."""
        edge_set = self.graph.edge_sets[edge_type]
        pieces = [np.empty(0, np.int64)]
        for shard, rows in edge_set.dst.by_shard(nodes):
            indptr = self._keep(_read_edges, edge_set, shard).indptr
            pieces.append(indptr[rows + 1] - indptr[rows])
        return np.concatenate(pieces)

    def _keep(self, read: Callable[[Any, int], Any], table: NodeSet | EdgeSet, shard: int) -> Any:
        """Returns `read(table, shard)`, from memory if it is still there."""
        key = (read, table.type, shard)
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
            decoded = read(table, shard)
            self._kept[key] = decoded
            self._room -= decoded.nbytes
            while self._room < 0:
                _, oldest = self._kept.popitem(last=False)
                self._room += oldest.nbytes
            return decoded


def _read_id_hashes(node_set: NodeSet, shard: int) -> np.ndarray:
    id_hashes: np.ndarray = node_set.read(shard, [ID_HASH])[ID_HASH].to_numpy()
    return id_hashes


def _read_nodes(node_set: NodeSet, shard: int) -> _NodeShard:
    # Taking rows from a table of several chunks would join them every time.
    if node_set.version_counts is None:
        rows = node_set.read(shard).combine_chunks()
        return _NodeShard(np.arange(len(rows) + 1), rows)
    versions = Versions.of(node_set)
    rows = versions.read(shard).combine_chunks()
    return _NodeShard(np.append(versions.first_rows(shard), len(rows)), rows)


def _read_edges(edge_set: EdgeSet, shard: int) -> _EdgeShard:
    edges = Edges.joined([edge_set.empty(), *edge_set.read(shard)])
    span = edge_set.dst.span(shard)
    bounds = np.arange(span.start, span.stop + 1, dtype=edges.dst.dtype)
    return _EdgeShard(np.searchsorted(edges.dst, bounds), edges)


def _positions(indptr: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the ranges from `indptr[row]` up to `indptr[row + 1]`, one after another."""
    counts = indptr[rows + 1] - indptr[rows]
    starts_in_result = counts.cumsum() - counts
    positions: np.ndarray = np.arange(counts.sum()) + np.repeat(indptr[rows] - starts_in_result, counts)
    return positions
