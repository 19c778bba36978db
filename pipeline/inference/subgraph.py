"""The full k-hop neighbourhood of a few nodes, in memory, from which those are embedded or explained."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from partitioning.construct.overlay import Overlay
from partitioning.formats.graph import ID_HASH, TIE, Edges, NodeSet
from partitioning.formats.types import EdgeType, NodeType
from pipeline.encoders.columns import Columns
from pipeline.inference.as_of import edges_by_layer
from pipeline.inference.id_files import SavedIdVectors
from pipeline.inference.known_labels import known_labels
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.inference.neighbourhood import needed_hops
from pipeline.inference.scratch import Scratch
from pipeline.nn.label_inputs import LabelInputs
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ALONE
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import ages_at
from pipeline.stores import Adjacency, PartitionBook, as_tensor
from pipeline.stores.history import read_history

_LABEL_HOPS = 2  # as far as --label-inputs looks


@dataclass(frozen=True)
class Subgraph:
    """Some `nodes` of a graph, and `edges` that number those from 0.

    The outermost nodes keep no edges. Their outputs are then wrong, but no wanted node reads those.
    """

    graph: Overlay
    model: Model
    id_vectors: SavedIdVectors
    scratch: Scratch
    at: float | None
    nodes: dict[NodeType, np.ndarray]  # sorted, in the graph's numbers
    node_sets: dict[NodeType, NodeSet]  # their columns as of `at`, in one shard
    edges: dict[EdgeType, Adjacency]

    @classmethod
    def around(
        cls,
        wanted: dict[NodeType, np.ndarray],
        graph: Overlay,
        model: Model,
        id_vectors: SavedIdVectors,
        scratch: Scratch,
        at: float | None,
    ) -> Self:
        """Reads the nodes and edges that the embeddings of some sorted nodes depend on."""
        nodes = dict.fromkeys(graph.schema.node_types, np.empty(0, np.int64)) | wanted
        hops = max(len(model.layers), _LABEL_HOPS) if model.labels else len(model.layers)
        for _ in range(hops):
            count_before = sum(map(len, nodes.values()))
            edges = {edge_type: graph.in_edges(edge_type, nodes[edge_type[2]]) for edge_type in graph.schema.edge_types}
            for (src_type, _, _), found in edges.items():
                nodes[src_type] = np.union1d(nodes[src_type], found.src)
            if sum(map(len, nodes.values())) == count_before:
                break
        adjacencies = {}
        for edge_type, found in edges.items():
            src_type, _, dst_type = edge_type
            adjacencies[edge_type] = _renumbered(found, nodes[src_type], nodes[dst_type])
        node_sets = {node_type: graph.take_nodes(node_type, numbers, at) for node_type, numbers in nodes.items()}
        return cls(graph, model, id_vectors, scratch, at, nodes, node_sets, adjacencies)

    @property
    def books(self) -> dict[NodeType, PartitionBook]:
        return {node_type: PartitionBook([range(len(nodes))], ALONE) for node_type, nodes in self.nodes.items()}

    @torch.no_grad()
    def embed(self, node_type: NodeType, wanted: np.ndarray, device: torch.device) -> Tensor:
        """Returns the embeddings of some sorted nodes that it was read around."""
        model = self.model.to(device)
        is_wanted = torch.from_numpy(np.isin(self.nodes[node_type], wanted))
        by_layer = edges_by_layer(self.edges, model.layers, self.at, self.graph.delays)
        hops = needed_hops(by_layer, self.books, {node_type: is_wanted.nonzero().flatten()}, self.scratch)
        inference = LayerwiseInference(
            layers=model.layers,
            hops=hops,
            inputs=lambda name: [self.inputs(name)],
            id_hashes=self.id_hashes,
            scratch=self.scratch,
            device=device,
            at=self.at,
            neighbour_labels=self.neighbour_labels(model.labels) if model.labels else None,
            history=lambda name, rows: model.encode_history(name, self.history(name, rows).to(device)),
        )
        embeddings = inference.run()[node_type]
        chosen = is_wanted[inference.output_rows[node_type]]
        pieces = []
        for rows in inference.chunks(node_type):
            if chosen[rows].any():
                pieces.append(embeddings(rows)[chosen[rows]])
        return torch.cat(pieces)

    def id_hashes(self, node_type: NodeType) -> Tensor:
        return as_tensor(self.node_sets[node_type].read_column(ID_HASH).to_numpy().view(np.int64))

    def inputs(self, node_type: NodeType) -> Rows:
        """Reads the first layer's whole input, for the nodes of one type."""
        node_set = self.node_sets[node_type]
        return read_inputs(self.model, self.id_vectors, self.graph, self.nodes[node_type], node_set, self.at)

    def history(self, node_type: NodeType, rows: Tensor) -> Tensor:
        """Returns the history of some rows of `nodes`, for a type that has any. Only those it was read around count."""
        history = self.model.encoders[node_type].encoding.history
        assert history is not None and self.at is not None
        times = torch.full(rows.shape, self.at, dtype=torch.float64)
        return read_history(history, self.edges, self.graph.delays, rows, times)

    def neighbour_labels(self, inputs: LabelInputs) -> Tensor:
        """Returns the summary of --label-inputs for each node of the labelled type."""

        def total(edge_type: EdgeType, table: Tensor) -> Tensor:
            edges = self.edges[edge_type]
            # A neighbour counts once, however many edges it has. Each pair is packed into one integer to find those.
            pairs = (torch.repeat_interleave(edges.degrees()) << 32 | edges.indices).unique()
            dst = pairs >> 32
            src = pairs.int()  # the low 32 bits
            return table.new_zeros(edges.num_nodes, table.shape[1]).index_add_(0, dst, table[src])

        # A node with versions has the label of its last, whatever the time.
        node_set = self.graph.take_nodes(inputs.node_type, self.nodes[inputs.node_type], None)
        return inputs.summarize(known_labels(inputs, node_set, node_set.shards, "the nodes"), total)


def read_inputs(
    model: Model, id_vectors: SavedIdVectors, graph: Overlay, nodes: np.ndarray, node_set: NodeSet, at: float | None
) -> Rows:
    """Returns the first layer's whole input for some `nodes`. `node_set` has their columns, from `take_nodes`."""
    encoder = model.encoders[node_set.type]
    if not len(nodes):  # such a set has no columns
        return torch.zeros(0, encoder.out_feats)
    degrees = None
    if encoder.encoding.degrees:
        degrees = torch.from_numpy(graph.in_degrees(node_set.type, nodes))
    columns = Columns.of_shard(node_set, 0, degrees)
    if encoder.schema.ages:
        timestamps = torch.tensor(node_set.read_timestamps(node_set.shards))
        columns = replace(columns, ages=ages_at(at or 0.0, timestamps))
    if encoder.encoding.id_dim:
        vectors = torch.zeros(len(nodes), encoder.encoding.id_dim)
        id_vectors.fill(node_set.type, node_set.read_column(ID_HASH).to_numpy(), vectors)
        columns = replace(columns, id_vectors=vectors)
    return encoder.all_inputs(columns, len(nodes))


def neighbour_lists(edges: Edges, destinations: np.ndarray) -> Adjacency:
    """Returns a list for each of some sorted destinations. The sources keep their numbers."""
    indptr = np.append(edges.dst.searchsorted(destinations), len(edges.dst))
    edata = {name: torch.from_numpy(values) for name, values in edges.edata.items() if name != TIE}
    return Adjacency(0, torch.from_numpy(indptr), torch.from_numpy(edges.src.astype(np.int32)), edata)


def _renumbered(edges: Edges, sources: np.ndarray, destinations: np.ndarray) -> Adjacency:
    """Returns edges as neighbour lists, in which a node's number is its place among some sorted nodes."""
    return neighbour_lists(edges._replace(src=np.searchsorted(sources, edges.src)), destinations)
