"""Seeds in a `Subgraph`, and a loader of a tree for each, as pairs and explanations need."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.types import NodeType
from pipeline.inference.local import LocalSource
from pipeline.inference.subgraph import Subgraph
from pipeline.nn.footprint import sample_in_pieces
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ALONE
from pipeline.runtime.sparse import Rows, SparseRows
from pipeline.sampling.loader import NeighborLoader
from pipeline.sampling.samplers import KeyedSampler
from pipeline.stores import HOST, Seeds
from pipeline.stores.features import FeatureTable, SparseFeatureTable
from pipeline.stores.pair_history import read_pair_history
from pipeline.stores.replicated import ReplicatedStore
from pipeline.stores.seeds import PairSeeds


def seeds_in(near: Subgraph, node_type: NodeType, nodes: np.ndarray) -> Seeds:
    """Returns some of the nodes that a subgraph was read around, in its numbers and with all their inputs."""
    model = near.model
    rows = torch.from_numpy(np.searchsorted(near.nodes[node_type], nodes))
    seeds = Seeds(node_type, rows, neighbour_labels=near.neighbour_labels(model.labels)[rows] if model.labels else None)
    if model.encoders[node_type].encoding.history:
        seeds = replace(seeds, history=near.history(node_type, rows))
    return seeds


def pairs_in_subgraph(
    model: Model, source: LocalSource, src_nodes: np.ndarray, dst_nodes: np.ndarray, time: float | None
) -> tuple[Subgraph, PairSeeds]:
    """Reads the subgraph around both ends of some pairs. Returns it, and the pairs in its numbers with their inputs."""
    assert model.pairs is not None
    edge_type = model.pairs.edge_type
    src_type, relation, dst_type = edge_type
    wanted = {src_type: np.unique(src_nodes)}
    wanted[dst_type] = np.union1d(wanted.get(dst_type, dst_nodes), dst_nodes)
    near = source.subgraph(model, wanted, time)
    src = torch.from_numpy(np.searchsorted(near.nodes[src_type], src_nodes))
    dst = torch.from_numpy(np.searchsorted(near.nodes[dst_type], dst_nodes))
    times = torch.full(src.shape, near.at or 0.0, dtype=torch.float64)
    delays = near.graph.delays
    both_directions = tuple(near.graph.schema.relations[relation].edge_types(relation))
    seeds = PairSeeds(
        src_type,
        src,
        times=times,
        tree_keys=src,
        history=near.history(src_type, src) if model.encoders[src_type].encoding.history else None,
        dst_type=dst_type,
        dst_nodes=dst,
        dst_times=times,
        dst_history=near.history(dst_type, dst) if model.encoders[dst_type].encoding.history else None,
        exclude=() if edge_type in delays else both_directions,
    )
    sums = model.pairs.sums
    if sums:
        directions = [(src, dst), (dst, src)][: len(sums.edges)]
        edges = near.edges[edge_type]
        parts = [read_pair_history(sums, edges, delays[edge_type], start, end, times) for start, end in directions]
        seeds = replace(seeds, pair_history=torch.cat(parts, 1))
    return near, seeds


def embed_pairs(
    model: Model, source: LocalSource, src_nodes: np.ndarray, dst_nodes: np.ndarray, time: float | None
) -> Tensor:
    """Returns the embedding of each of some pairs, to which the head applies."""
    near, pairs = pairs_in_subgraph(model, source, src_nodes, dst_nodes, time)
    loader = tree_loader(near, samples=True)
    pieces = sample_in_pieces(model.eval(), loader, pairs, "inference", source.scratch.memory, ALONE)
    return torch.cat([model(loader.fetch_features(sampled)) for sampled in pieces])


def tree_loader(near: Subgraph, samples: bool) -> NeighborLoader:
    """Returns a loader of trees with the edges that inference reads: all, unless that `samples` up to the fanouts."""
    model = near.model
    store = ReplicatedStore(
        {edge_type: KeyedSampler(edges) for edge_type, edges in near.edges.items()},
        {name: _feature_table(near.inputs(name)) for name in near.nodes},
        near.books,
        {edge_type: edges.max_degree() for edge_type, edges in near.edges.items()},
        HOST,
        at=near.at,
        delays=near.graph.delays,
    )
    loader = replace(model.layers.loader(store), disjoint=True, random=False)
    if samples or loader.shuffles_neighbours:
        return loader
    fanouts = {edge_type: (max(degree, 1),) * loader.num_layers for edge_type, degree in store.max_degrees.items()}
    return replace(loader, fanouts=fanouts)


def _feature_table(rows: Rows) -> FeatureTable | SparseFeatureTable:
    """It has at least one row, which a block's padding can point at."""
    if isinstance(rows, SparseRows):
        return SparseFeatureTable(rows.table, HOST)
    return FeatureTable(rows if len(rows) else rows.new_zeros(1, rows.shape[1]), HOST)
