"""The source for a server: a whole graph in memory, with the output of every layer for every node.

A node whose neighbourhood is as stored is only looked up. Rows that are laid over the graph make the nodes near them
*stale*, one hop further at each layer, and so does another time than that of the tables. Only the stale nodes that an
answer needs are computed again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from partitioning.construct.overlay import Overlay
from partitioning.formats.graph import ID_HASH, WEIGHT
from partitioning.formats.lookup import Latest
from partitioning.formats.times import visible_before
from partitioning.formats.types import EdgeType, NodeType
from pipeline.inference.as_of import edges_as_of
from pipeline.inference.full_block import FullBlock
from pipeline.inference.layer_tables import LayerRows, LayerTables, Staleness
from pipeline.inference.local import LocalSource
from pipeline.inference.predictor import Embed, Piece
from pipeline.inference.subgraph import neighbour_lists, read_inputs
from pipeline.nn.layer import AveragingLayer
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ALONE
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import VISIBLE
from pipeline.stores import HOST, Adjacency, PartitionBook, Seeds, as_tensor
from pipeline.stores.history import read_history

_NO_NODES = np.empty(0, np.int64)


@dataclass(frozen=True)
class ResidentSource:
    """Embeds a few nodes on the CPU, at one time for all.

    Args:
        local: Reads the graph, with any rows laid over it.
        tables: What the model makes of the stored graph.
    """

    local: LocalSource
    tables: LayerTables

    def prepare(self, model: Model, ends: Sequence[Seeds], time: float | None) -> Embed:
        """Finds which nodes are stale."""
        at = self.tables.at if time is None else time
        update = _Update(model, self.local, self.tables, Staleness(self.local.graph, model, at != self.tables.at), at)

        def embed(lists: Sequence[Seeds]) -> Iterator[Piece]:
            for end_index, seeds in enumerate(lists):
                assert seeds.times is None
                nodes = seeds.nodes.numpy()
                layer = update.layer(len(model.layers), {seeds.node_type: [nodes]})
                yield Piece(end_index, seeds, layer[seeds.node_type].take(nodes))

        return embed


@dataclass(frozen=True)
class _Update:
    """Computes stale nodes. Depth 0 is the inputs, and depth k the output of the k-th layer."""

    model: Model
    local: LocalSource
    tables: LayerTables
    staleness: Staleness
    at: float | None

    @property
    def graph(self) -> Overlay:
        return self.local.graph

    def layer(self, depth: int, needed: dict[NodeType, list[np.ndarray]]) -> dict[NodeType, LayerRows]:
        """Returns a layer in which the `needed` nodes are up to date. Those may come in any order, and may repeat."""
        stale = {}
        for node_type, lists in needed.items():
            nodes = self.staleness.among(depth, node_type, np.concatenate(lists))
            if len(nodes):
                stale[node_type] = nodes
        fresh = self._outputs(depth, stale) if depth and stale else self._inputs(stale)
        return {
            node_type: LayerRows(
                self.tables.by_depth[depth][node_type],
                self.graph.numberings[node_type],
                stale.get(node_type, _NO_NODES),
                fresh.get(node_type),
            )
            for node_type in needed
        }

    def _inputs(self, nodes_by_type: dict[NodeType, np.ndarray]) -> dict[NodeType, Rows]:
        inputs = {}
        for node_type, nodes in nodes_by_type.items():
            node_set = self.graph.take_nodes(node_type, nodes, self.at)
            inputs[node_type] = read_inputs(self.model, self.local.id_vectors, self.graph, nodes, node_set, self.at)
        return inputs

    def _outputs(self, depth: int, nodes_by_type: dict[NodeType, np.ndarray]) -> dict[NodeType, Tensor]:
        """Runs one layer for some sorted nodes, after the layers below it for those that it reads."""
        layers = self.model.layers
        index = depth - 1
        edges = {}
        needed = {node_type: [nodes] for node_type, nodes in nodes_by_type.items()}
        for edge_type in layers.fanouts:
            src_type, _, dst_type = edge_type
            if dst_type in nodes_by_type:
                edges[edge_type] = self._edges(index, edge_type, nodes_by_type[dst_type])
                needed.setdefault(src_type, []).append(edges[edge_type].indices.numpy())
        below = self.layer(depth - 1, needed)

        outputs = {}
        for node_type, nodes in nodes_by_type.items():
            h_dst = below[node_type].take(nodes)
            terms = []
            for edge_type, lists in edges.items():
                if edge_type[2] == node_type:
                    terms += self._terms(index, edge_type, lists, below[edge_type[0]], nodes, h_dst)
            labels = self._neighbour_labels(node_type, nodes) if layers.reads_labels(index, node_type) else None
            history = self._history(node_type, nodes) if layers.reads_history(index, node_type) else None
            outputs[node_type] = layers.update(index, node_type, terms, h_dst, labels, history)
        return outputs

    def _edges(self, index: int, edge_type: EdgeType, nodes: np.ndarray) -> Adjacency:
        """Returns the edges that a layer reads: all, unless the graph has timed edges. See `as_of.py`."""
        delays = self.graph.delays
        if self.at is None or not delays:
            return neighbour_lists(self.graph.in_edges(edge_type, nodes), nodes)
        layers = self.model.layers
        fanout = layers.fanouts[edge_type][index]
        before = visible_before(self.at, delays.get(edge_type, 0))
        latest = Latest(fanout, before) if layers.recent and edge_type in delays else None
        edges, num_left_out = self.graph.latest_in_edges(edge_type, nodes, latest)
        lists = edges_as_of(neighbour_lists(edges, nodes), before, fanout, layers.recent)
        if num_left_out.any():
            lists.edata[VISIBLE] += torch.from_numpy(np.repeat(num_left_out, np.diff(lists.indptr.numpy())))
        return lists

    def _terms(
        self, index: int, edge_type: EdgeType, lists: Adjacency, sources: LayerRows, nodes: np.ndarray, h_dst: Tensor
    ) -> list[Tensor]:
        """Returns what one edge type gives to some `nodes`."""
        layers = self.model.layers
        layer = layers.stack[index][edge_type]
        rows = slice(0, len(nodes))
        if not isinstance(layer, AveragingLayer):
            src_nodes, places = np.unique(lists.indices.numpy(), return_inverse=True)
            renumbered = replace(lists, indices=torch.from_numpy(places.astype(np.int32)))
            block = self._block(edge_type, renumbered, src_nodes, nodes)
            terms = layers.aggregate_all(index, edge_type, sources.take(src_nodes), h_dst, block, self.at)
            return [term(rows) for term in terms]

        # The mean is summed straight from the tables, since a copy of the neighbours' rows would take most of the time.
        mean = sources.mean(lists.indptr.numpy(), lists.indices.numpy(), lists.edata.get(WEIGHT))
        outputs = [layer.combine(h_dst, mean, lists.degrees())]
        edge_term = layers.edge_term(index, edge_type)
        if edge_term:
            outputs.append(edge_term.infer(self._block(edge_type, lists, _NO_NODES, nodes), self.at)(rows))
        return outputs

    def _block(self, edge_type: EdgeType, lists: Adjacency, src_nodes: np.ndarray, dst_nodes: np.ndarray) -> FullBlock:
        src_type, _, dst_type = edge_type

        def id_hashes() -> tuple[Tensor, Tensor]:
            return self._id_hashes(src_type, src_nodes), self._id_hashes(dst_type, dst_nodes)

        book = PartitionBook([range(len(src_nodes))], ALONE)
        widths = [self.model.layers.dim]
        return FullBlock(lists, book, self.local.scratch, HOST, widths, id_hashes, one_type=src_type == dst_type)

    def _id_hashes(self, node_type: NodeType, nodes: np.ndarray) -> Tensor:
        node_set = self.graph.take_nodes(node_type, nodes, self.at)
        return as_tensor(node_set.read_column(ID_HASH).to_numpy().view(np.int64))

    def _history(self, node_type: NodeType, nodes: np.ndarray) -> Tensor:
        history = self.model.encoders[node_type].encoding.history
        assert history is not None and self.at is not None
        lists = {}
        for edges in history.edges:
            src, relation, dst = edges.edge_type
            lists[src, relation, dst] = neighbour_lists(self.graph.in_edges((src, relation, dst), nodes), nodes)
        times = torch.full((len(nodes),), self.at, dtype=torch.float64)
        sums = read_history(history, lists, self.graph.delays, torch.arange(len(nodes)), times)
        return self.model.encode_history(node_type, sums)

    def _neighbour_labels(self, node_type: NodeType, nodes: np.ndarray) -> Tensor:
        assert self.model.labels is not None
        near = self.local.subgraph(self.model, {node_type: nodes}, self.at)
        return near.neighbour_labels(self.model.labels)[np.searchsorted(near.nodes[node_type], nodes)]
