"""Every layer's output for all nodes of a stored graph, and what stays true of that under a request's rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.construct.overlay import Numbering, Overlay
from partitioning.formats.types import NodeType
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.kernels import dense
from pipeline.kernels.plain import TINY
from pipeline.nn.matmul_backends import fastest_backend, using_backend
from pipeline.nn.model import Model
from pipeline.runtime.sparse import Rows, SparseRows
from pipeline.stores import View, Worker

_SPARSE_BAG = 64  # rows that are summed before they become dense


@dataclass(frozen=True)
class LayerTables:
    """The inputs and then each layer's output, with a row for each stored node, as of the time `at`."""

    by_depth: list[dict[NodeType, Rows]]
    at: float | None

    @classmethod
    def compute(cls, worker: Worker, model: Model, precision: str, at: float | None) -> Self:
        """Embeds the graph as `embed` does. The model must have its `id_tables`."""
        everything = dict.fromkeys(worker.graph.node_sets)
        with using_backend(fastest_backend(worker, training=False)):
            inference = LayerwiseInference.for_worker(
                worker, model, View(all_splits=True, at=at), precision, everything
            )
            return cls([dict(tables) for tables in inference.all_layers()], at)

    def embeddings(self, node_type: NodeType) -> Tensor:
        return dense(self.by_depth[-1][node_type])


class Staleness:
    """Knows, for each depth, the nodes whose rows in the `LayerTables` no longer hold.

    Args:
        graph: The stored graph, with any rows laid over it.
        model: The model that made the tables.
        is_other_time: Whether the time that is asked about differs from theirs.
    """

    def __init__(self, graph: Overlay, model: Model, is_other_time: bool) -> None:
        self._graph = graph
        self._last_depth = len(model.layers)
        self._is_unchanged = not is_other_time and not graph.has_rows
        self._by_depth: list[dict[NodeType, np.ndarray | None]] = []  # None stands for all nodes
        if self._is_unchanged:
            return
        inputs: dict[NodeType, np.ndarray | None] = {}
        for node_type, schema in graph.schema.node_types.items():
            if is_other_time and (schema.versioned or schema.timestamp_columns):
                inputs[node_type] = None
                continue
            # A type without a node table gets a row for each end of an edge, which changes nothing of a stored node.
            changed = [graph.numberings[node_type].new_nodes]
            if schema.column_names and node_type in graph.own_nodes:
                changed.append(graph.own_nodes[node_type])
            if model.encoders[node_type].encoding.degrees:
                changed += [edges.dst for edge_type, edges in graph.own_edges.items() if edge_type[2] == node_type]
            inputs[node_type] = np.unique(np.concatenate(changed))
        self._by_depth.append(inputs)
        for _ in range(1, self._last_depth):
            self._by_depth.append(dict.fromkeys(inputs) if is_other_time else self._one_hop_on(self._by_depth[-1]))

    def among(self, depth: int, node_type: NodeType, nodes: np.ndarray) -> np.ndarray:
        """Returns the stale ones of any nodes, sorted and distinct. At the last depth, it takes all to be stale."""
        if self._is_unchanged:
            return np.empty(0, np.int64)
        stale = None if depth == self._last_depth else self._by_depth[depth][node_type]
        if stale is not None:
            nodes = nodes[_places(stale, nodes) >= 0]
        return np.unique(nodes).astype(np.int64)

    def _one_hop_on(self, stale: dict[NodeType, np.ndarray | None]) -> dict[NodeType, np.ndarray | None]:
        """Adds the nodes that have a new edge, or an edge from a stale node."""
        graph = self._graph
        reached: dict[NodeType, list[np.ndarray]] = {
            name: [nodes] for name, nodes in stale.items() if nodes is not None
        }
        for name, relation in graph.schema.relations.items():
            directions = relation.edge_types(name)
            for edge_type, reverse in zip(directions, reversed(directions), strict=True):
                src_type, _, dst_type = edge_type
                if dst_type not in reached:
                    continue
                reached[dst_type].append(graph.own_edges[edge_type].dst)
                sources = stale[src_type]
                if sources is not None:
                    _, is_stored = graph.numberings[src_type].to_stored(sources)
                    sources = sources[is_stored]  # a new node has only new edges
                    if not len(sources):
                        continue
                if sources is None or (reverse == edge_type and not relation.undirected):
                    del reached[dst_type]  # a directed graph does not store where a node's edges lead
                else:
                    reached[dst_type].append(graph.in_edges(reverse, sources).src)
        return {name: np.unique(np.concatenate(reached[name])) if name in reached else None for name in stale}


@dataclass(frozen=True)
class LayerRows:
    """One type's rows at one depth: those of a table, but for some nodes that have been computed again."""

    table: Rows
    numbering: Numbering
    fresh_nodes: np.ndarray  # sorted
    fresh: Rows | None  # their rows

    def take(self, nodes: np.ndarray) -> Tensor:
        """Returns the rows of any nodes."""
        if self.fresh is None:
            stored_nodes, _ = self.numbering.to_stored(nodes)
            return dense(self.table[torch.from_numpy(stored_nodes)])
        if np.array_equal(nodes, self.fresh_nodes):
            return dense(self.fresh)
        places = _places(self.fresh_nodes, nodes)
        if (places >= 0).all():
            return dense(self.fresh[torch.from_numpy(places)])
        return self._weighted_sums(np.arange(len(nodes) + 1), nodes, np.ones(len(nodes), np.float32))

    def mean(self, indptr: np.ndarray, nodes: np.ndarray, weights: Tensor | None) -> Tensor:
        """Returns the mean row of each of some lists of nodes, or zeros for an empty list."""
        counts = np.diff(indptr)
        if weights is None:
            return self._weighted_sums(indptr, nodes, np.repeat(1 / np.maximum(counts, 1), counts).astype(np.float32))
        lists = np.repeat(np.arange(len(counts)), counts)
        totals = np.bincount(lists, weights.numpy(), minlength=len(counts)).clip(min=TINY)
        return self._weighted_sums(indptr, nodes, (weights.numpy() / totals[lists]).astype(np.float32))

    def _weighted_sums(self, indptr: np.ndarray, nodes: np.ndarray, weights: np.ndarray) -> Tensor:
        places = _places(self.fresh_nodes, nodes)
        is_fresh = places >= 0
        fresh_indptr = np.flatnonzero(is_fresh).searchsorted(indptr)
        stored_nodes, _ = self.numbering.to_stored(nodes[~is_fresh])
        sums = _sum_lists(self.table, indptr - fresh_indptr, stored_nodes, weights[~is_fresh])
        if self.fresh is not None:
            sums += _sum_lists(self.fresh, fresh_indptr, places[is_fresh], weights[is_fresh])
        return sums


def _places(sorted_nodes: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Returns where each of `nodes` is among some sorted ones, or -1."""
    if not len(sorted_nodes):
        return np.full(len(nodes), -1)
    places = sorted_nodes.searchsorted(nodes)
    return np.where(sorted_nodes.take(places, mode="clip") == nodes, places, -1)


def _sum_lists(table: Rows, indptr: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> Tensor:
    """Returns the weighted sum of each of some lists of a table's rows."""
    if not len(rows):
        return torch.zeros(len(indptr) - 1, table.shape[1])
    if isinstance(table, Tensor):
        index = torch.from_numpy(rows.astype(np.int64, copy=False))
        offsets = torch.from_numpy(indptr[:-1])
        return F.embedding_bag(index, table, offsets, mode="sum", per_sample_weights=torch.from_numpy(weights))

    # Sparse rows are summed in bags of one size, so each list is cut into as many as it needs.
    counts = np.diff(indptr)
    bags_per_list = -(-counts // _SPARSE_BAG)
    first_slots = (bags_per_list.cumsum() - bags_per_list) * _SPARSE_BAG
    slots = torch.from_numpy(np.arange(len(rows)) + np.repeat(first_slots - indptr[:-1], counts))
    index = torch.zeros(int(bags_per_list.sum()), _SPARSE_BAG, dtype=torch.int64)
    coefficients = torch.zeros(index.shape)
    index.view(-1)[slots] = table.index[torch.from_numpy(rows), 0]
    coefficients.view(-1)[slots] = torch.from_numpy(weights)
    list_of_bag = torch.repeat_interleave(torch.from_numpy(bags_per_list))
    sums = torch.zeros(len(counts), table.shape[1])
    return sums.index_add_(0, list_of_bag, dense(SparseRows(table.table, index, coefficients)))
