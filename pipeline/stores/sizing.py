"""Whether a machine can hold a whole graph. It needs no torch, so that a driver can ask too."""

import pyarrow.compute as pc

from partitioning.graph import Graph, category_column

DEGREE_BUCKETS = 16
MAX_VOCABULARY = 1000
_SHARE_FOR_GRAPH = 0.7  # of a machine's memory
_SAMPLED_NODES = 100_000


def input_width(graph: Graph, degrees: bool) -> int:
    """About how many values a node has once its categories are one-hot, before any vocabulary has been counted."""
    width = graph.features
    for name in graph.categories:
        values = graph.take(nodes := graph.sample(_SAMPLED_NODES), category_column(name)).drop_null()
        counts = pc.value_counts(values).field("counts").to_numpy()
        more_unseen = len(nodes) < graph.nodes and (counts == 1).any()
        width += MAX_VOCABULARY if more_unseen else min(int((counts > 1).sum()), MAX_VOCABULARY)
    return width + (1 + DEGREE_BUCKETS) * (degrees or not width)


def whole_graph_bytes(graph: Graph, dim: int, inputs: int) -> int:
    """The edges, `inputs` features a node, and the tables of inference with layers `dim` wide."""
    return (4 + 4 * graph.weighted) * graph.edges + graph.nodes * (8 + 4 * inputs + 3 * 4 * dim)


def fits_one_machine(graph: Graph, dim: int, inputs: int, memory: float) -> bool:
    return whole_graph_bytes(graph, dim, inputs) <= _SHARE_FOR_GRAPH * memory
