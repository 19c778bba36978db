"""What times add to a batch: the age of each sampled edge, and each node's version and the ages of its dates."""

from dataclasses import replace

import torch
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.block import Block
from pipeline.runtime.times import ages_at, with_ages
from pipeline.sampling.frontier import Frontier
from pipeline.sampling.minibatch import Hop
from pipeline.stores import Seeds, Store


def query_times(store: Store, nodes: Seeds) -> Tensor:
    """Returns [nodes] in float64: when each node is asked about. That is its own time, or else the store's."""
    if nodes.times is not None:
        return nodes.times
    return torch.full_like(nodes.nodes, store.at or 0.0, dtype=torch.float64)


def with_edge_ages(store: Store, block: Block, dst: Seeds) -> Block:
    """Replaces the times of a block's edges with their ages, at the time of each edge's destination."""
    if store.at is None:
        return block
    dst_times = block.select(query_times(store, dst))
    return replace(block, edata=with_ages(block.edata, dst_times[:, None, None]))


def feature_rows_and_ages(
    store: Store, inputs: Frontier, averaged_hop: Hop
) -> tuple[dict[NodeType | EdgeType, Tensor], dict[NodeType | EdgeType, Tensor]]:
    """Returns the `feature_rows` and the `ages` of a `SampledBatch`. A collective.

    Args:
        store: Knows the nodes' versions and dates.
        inputs: The nodes whose features the first layer reads.
        averaged_hop: The outer hop if only its mean is read, and otherwise empty. Its destinations are `inputs`.
    """
    rows: dict[NodeType | EdgeType, Tensor] = {}
    ages: dict[NodeType | EdgeType, Tensor] = {}

    def depends_on_time(node_type: NodeType) -> bool:
        return node_type in store.versions or node_type in store.timestamps

    def look_up(name: NodeType | EdgeType, node_type: NodeType, times: Tensor) -> None:
        if node_type in store.versions:
            rows[name] = store.find_versions(node_type, rows[name], times)
        if node_type in store.timestamps:
            ages[name] = ages_at(times[..., None], store.read_timestamps(node_type, rows[name]))

    for node_type, nodes in inputs.items():
        rows[node_type] = nodes.nodes
        if depends_on_time(node_type):
            look_up(node_type, node_type, query_times(store, nodes))
    for edge_type, block in averaged_hop.items():
        src_type, _, dst_type = edge_type
        rows[edge_type] = block.index
        if depends_on_time(src_type):
            dst_times = block.select(query_times(store, inputs[dst_type]))
            look_up(edge_type, src_type, dst_times[:, None])
    return rows, ages
