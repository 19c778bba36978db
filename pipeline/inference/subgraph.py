"""Exact inference for a few nodes, from the subgraph of their full k-hop neighbourhood."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH, MAX_NODES, TIMESTAMPS, Graph, unpack_rows
from partitioning.formats.types import EdgeType, NodeType
from pipeline.inference.as_of import edges_by_layer
from pipeline.inference.layerwise import LayerwiseInference, age_codes
from pipeline.inference.neighbourhood import needed_hops
from pipeline.inference.scratch import Scratch
from pipeline.nn.encoder import FeatureEncoder, unscaled_reader
from pipeline.nn.model import Model
from pipeline.stores import HOST, Adjacency, PartitionBook, Worker

IdVectors = Callable[[NodeType, np.ndarray, Tensor], object]
"""Fills a table with the learned vectors of some id hashes."""


def infer_some(
    worker: Worker, model: Model, node_type: NodeType, wanted: np.ndarray, id_vectors: IdVectors, at: float | None
) -> Tensor:
    """Returns the embeddings of the sorted nodes `wanted`. The worker must be the only one."""
    graph, layers, scratch = worker.graph, model.to(worker.device).layers, Scratch.of(worker, HOST)
    nodes, edges = _subgraph(graph, dict.fromkeys(graph.node_sets, wanted[:0]) | {node_type: wanted}, len(layers))

    def id_hashes(name: NodeType) -> Tensor:
        return torch.tensor(graph.node_sets[name].take(nodes[name], ID_HASH).to_numpy().view(np.int64))

    def inputs(name: NodeType) -> list[Tensor]:
        encoder = model.encoders[name]
        table, width = scratch.zeros(len(nodes[name]), encoder.out_feats), len(encoder.mean)
        if width:
            _read_features(graph, name, nodes[name], encoder, table[:, :width])
        if encoder.encoding.ages:
            timestamps = torch.tensor(unpack_rows(graph.node_sets[name].take(nodes[name], TIMESTAMPS), "<f8"))
            codes = age_codes(model, name, timestamps, at, scratch)
            table[:, width : width + codes.shape[1]] = codes
        if encoder.encoding.id_dim:
            id_vectors(name, id_hashes(name).numpy().view(np.uint64), table[:, -encoder.encoding.id_dim :])
        return [table]

    books = {name: PartitionBook([range(len(each))], worker.group) for name, each in nodes.items()}
    is_wanted = torch.from_numpy(np.isin(nodes[node_type], wanted))
    hops = needed_hops(edges_by_layer(edges, layers, at), books, {node_type: is_wanted.nonzero().flatten()}, scratch)
    inference = LayerwiseInference(layers, hops, inputs, id_hashes, scratch, worker.device, edges=model.edges, at=at)
    embeddings, chosen = inference.run()[node_type], is_wanted[inference.nodes[node_type]]
    return torch.cat([embeddings(rows)[chosen[rows]] for rows in inference.chunks(node_type) if chosen[rows].any()])


def _subgraph(
    graph: Graph, nodes: dict[NodeType, np.ndarray], hops: int
) -> tuple[dict[NodeType, np.ndarray], dict[EdgeType, Adjacency]]:
    """Returns the nodes within so many hops of some, and their edges, with positions among those nodes.

    The outermost nodes keep no edges. Their outputs are then wrong, but no wanted node reads those.
    """
    for _ in range(hops):
        edges = {
            edge_type: edge_set.into(nodes[edge_type[2]]).in_time_order()
            for edge_type, edge_set in graph.edge_sets.items()
        }
        for (src, _, _), found in edges.items():
            nodes = nodes | {src: np.union1d(nodes[src], found.src)}
    return nodes, {
        each: Adjacency(
            0,
            torch.from_numpy(np.searchsorted(found.dst, np.append(nodes[each[2]], MAX_NODES))),
            torch.from_numpy(np.searchsorted(nodes[each[0]], found.src)).int(),
            {name: torch.from_numpy(found.edata[name]) for name in graph.edge_sets[each].attributes},
        )
        for each, found in edges.items()
    }


def _read_features(graph: Graph, node_type: NodeType, nodes: np.ndarray, encoder: FeatureEncoder, out: Tensor) -> None:
    node_set, filled = graph.node_sets[node_type], 0
    for shard, rows in node_set.by_shard(nodes):
        degrees = torch.from_numpy(graph.in_degrees(node_type, shard)) if encoder.encoding.degrees else None
        out[filled : filled + len(rows)] = encoder.standardize(
            unscaled_reader(encoder.encoding, node_set, shard, degrees)(rows)
        )
        filled += len(rows)
