"""The full k-hop neighbourhood of a few nodes, in memory, from which those are embedded exactly or explained."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH, MAX_NODES, TIMESTAMPS, Graph, NodeSet, unpack_rows
from partitioning.formats.types import EdgeType, NodeType
from partitioning.formats.versions import as_of
from pipeline.inference.as_of import edges_by_layer
from pipeline.inference.known_labels import known_labels
from pipeline.inference.layerwise import LayerwiseInference, age_codes
from pipeline.inference.neighbourhood import needed_hops
from pipeline.inference.scratch import Scratch
from pipeline.nn.encoder import FeatureEncoder, unscaled_reader
from pipeline.nn.label_inputs import LabelInputs
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ALONE
from pipeline.stores import Adjacency, PartitionBook

IdVectors = Callable[[NodeType, np.ndarray, Tensor], object]
"""Fills a table with the learned vectors of some id hashes."""


@dataclass(frozen=True)
class Subgraph:
    """Some `nodes` of a graph, and `edges` that number those from 0.

    The outermost nodes keep no edges. Their outputs are then wrong, but no wanted node reads those.
    """

    graph: Graph
    model: Model
    id_vectors: IdVectors
    scratch: Scratch
    at: float | None
    nodes: dict[NodeType, np.ndarray]  # sorted
    edges: dict[EdgeType, Adjacency]

    @classmethod
    def around(
        cls,
        wanted: dict[NodeType, np.ndarray],
        graph: Graph,
        model: Model,
        id_vectors: IdVectors,
        scratch: Scratch,
        at: float | None,
    ) -> Self:
        """Reads the edges that the embeddings of some sorted nodes depend on."""
        nodes = dict.fromkeys(graph.node_sets, np.empty(0, np.int64)) | wanted
        for _ in range(max(len(model.layers), 2 * bool(model.labels))):
            before = sum(map(len, nodes.values()))
            edges = {name: each.into(nodes[name[2]]).in_time_order() for name, each in graph.edge_sets.items()}
            for (src, _, _), found in edges.items():
                nodes[src] = np.union1d(nodes[src], found.src)
            if sum(map(len, nodes.values())) == before:
                break
        local = {
            each: Adjacency(
                0,
                torch.from_numpy(np.searchsorted(found.dst, np.append(nodes[each[2]], MAX_NODES))),
                torch.from_numpy(np.searchsorted(nodes[each[0]], found.src)).int(),
                {name: torch.from_numpy(found.edata[name]) for name in graph.edge_sets[each].attributes},
            )
            for each, found in edges.items()
        }
        return cls(graph, model, id_vectors, scratch, at, nodes, local)

    @property
    def books(self) -> dict[NodeType, PartitionBook]:
        return {name: PartitionBook([range(len(each))], ALONE) for name, each in self.nodes.items()}

    @torch.no_grad()
    def embed(self, node_type: NodeType, wanted: np.ndarray, device: torch.device) -> Tensor:
        """Returns the embeddings of some sorted nodes that it was read around."""
        model, is_wanted = self.model.to(device), torch.from_numpy(np.isin(self.nodes[node_type], wanted))
        by_layer, rows = (
            edges_by_layer(self.edges, model.layers, self.at, self.graph.delays),
            is_wanted.nonzero().flatten(),
        )
        hops = needed_hops(by_layer, self.books, {node_type: rows}, self.scratch)
        inference = LayerwiseInference(
            model.layers,
            hops,
            lambda name: [self.inputs(name)],
            self.id_hashes,
            self.scratch,
            device,
            edges=model.edges,
            at=self.at,
            labels=(model.labels, self.neighbour_labels(model.labels)) if model.labels else None,
        )
        embeddings, chosen = inference.run()[node_type], is_wanted[inference.nodes[node_type]]
        return torch.cat([embeddings(rows)[chosen[rows]] for rows in inference.chunks(node_type) if chosen[rows].any()])

    def id_hashes(self, name: NodeType) -> Tensor:
        return torch.tensor(self.graph.node_sets[name].take(self.nodes[name], ID_HASH).to_numpy().view(np.int64))

    def inputs(self, name: NodeType) -> Tensor:
        """Reads the first layer's whole input, for the nodes of one type."""
        encoder, nodes = self.model.encoders[name], self.nodes[name]
        table, width = self.scratch.zeros(len(nodes), encoder.out_feats), len(encoder.mean)
        node_set = as_of(self.graph.node_sets[name], self.at)
        if width:
            _read_features(self.graph, node_set, nodes, encoder, table[:, :width])
        if encoder.encoding.ages:
            timestamps = torch.tensor(unpack_rows(node_set.take(nodes, TIMESTAMPS), "<f8"))
            codes = age_codes(self.model, name, timestamps, self.at, self.scratch)
            table[:, width : width + codes.shape[1]] = codes
        if encoder.encoding.id_dim:
            self.id_vectors(name, self.id_hashes(name).numpy().view(np.uint64), table[:, -encoder.encoding.id_dim :])
        return table

    def neighbour_labels(self, inputs: LabelInputs) -> Tensor:
        """Returns the summary of --label-inputs for each node of the labelled type."""

        def total(edge_type: EdgeType, table: Tensor) -> Tensor:
            edges = self.edges[edge_type]
            pairs = (torch.repeat_interleave(edges.degrees()) << 32 | edges.indices).unique()
            return table.new_zeros(edges.num_nodes, table.shape[1]).index_add_(0, pairs >> 32, table[pairs.int()])

        known = [torch.empty(0, inputs.width + 1)]
        for shard, rows in self.graph.node_sets[inputs.node_type].by_shard(self.nodes[inputs.node_type]):
            known.append(known_labels(inputs, self.graph, range(shard, shard + 1))[rows])
        return inputs.summarize(torch.cat(known), total)


def _read_features(graph: Graph, node_set: NodeSet, nodes: np.ndarray, encoder: FeatureEncoder, out: Tensor) -> None:
    filled = 0
    for shard, rows in node_set.by_shard(nodes):
        degrees = torch.from_numpy(graph.in_degrees(node_set.type, shard)) if encoder.encoding.degrees else None
        out[filled : filled + len(rows)] = encoder.standardize(
            unscaled_reader(encoder.encoding, node_set, shard, degrees)(rows)
        )
        filled += len(rows)
