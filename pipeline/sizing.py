"""Estimates whether one machine can hold a whole graph. It imports no torch, so that a driver can ask too."""

import pyarrow.compute as pc

from partitioning.formats.graph import Graph, NodeSet, category_column
from partitioning.formats.manifest import Encoding

MAX_VOCABULARY = 1000  # values of a categorical column that become features
_FRACTION_FOR_GRAPH = 0.7  # of a machine's memory
_SAMPLED_NODES = 100_000


def estimate_input_width(node_set: NodeSet, degrees: bool) -> int:
    """Estimates, from a sample, how many inputs a node has once its categories are one-hot."""
    width = node_set.num_features
    for name in node_set.categorical_columns:
        values = node_set.take(nodes := node_set.sample(_SAMPLED_NODES), category_column(name)).drop_null()
        counts = pc.value_counts(values).field("counts").to_numpy()
        more_unseen = len(nodes) < node_set.num_nodes and (counts == 1).any()
        width += MAX_VOCABULARY if more_unseen else min(int((counts > 1).sum()), MAX_VOCABULARY)
    return Encoding(degrees or not width).width(width)


def whole_graph_bytes(graph: Graph, dim: int, in_feats: int) -> int:
    """Returns the size of the edges, of `in_feats` features a node, and of inference's tables for layers `dim` wide."""
    return graph.edges.bytes_per_edge * graph.edges.num_edges + graph.nodes.num_nodes * (8 + 4 * in_feats + 3 * 4 * dim)


def fits_one_machine(graph: Graph, dim: int, in_feats: int, memory: float) -> bool:
    """Returns whether a machine with `memory` bytes can hold the whole graph, and have room to spare."""
    return whole_graph_bytes(graph, dim, in_feats) <= _FRACTION_FOR_GRAPH * memory
