"""Whether a machine can hold a whole graph. It needs no torch, so that a driver can ask too."""

from partitioning.graph import Graph

_SHARE_FOR_GRAPH = 0.7  # of a machine's memory


def whole_graph_bytes(graph: Graph, dim: int) -> int:
    """The edges, the features, and the tables of inference with layers `dim` wide."""
    return (4 + 4 * graph.weighted) * graph.edges + graph.nodes * (8 + 4 * graph.features + 3 * 4 * dim)


def fits_one_machine(graph: Graph, dim: int, memory: float) -> bool:
    return whole_graph_bytes(graph, dim) <= _SHARE_FOR_GRAPH * memory
