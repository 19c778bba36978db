"""A graph as the methods that cut it see it: all node types numbered one after another, and all edges alike."""

from collections.abc import Iterator

import numpy as np

from partitioning.formats.graph import TRAIN, Edges, Graph


class Union:
    """The shards of all node sets in a row, as `dgl.to_homogeneous` would have them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        node_sets = graph.node_sets.values()
        self._shards = [(node_set, shard) for node_set in node_sets for shard in node_set.shards]
        self._offsets = np.cumsum([0] + [node_set.shard_sizes[shard] for node_set, shard in self._shards])
        counts = np.cumsum([0] + [node_set.num_nodes for node_set in node_sets]).tolist()
        self.firsts: dict[str, int] = dict(zip(graph.node_sets, counts, strict=False))  # each type's first number
        self.shards = range(len(self._shards))
        self.num_nodes = counts[-1]
        self.directed = any(edge_set.reverse is None for edge_set in graph.edge_sets.values())

    def span(self, shards: range) -> range:
        return range(int(self._offsets[shards.start]), int(self._offsets[shards.stop]))

    def is_training(self, shards: range) -> np.ndarray:
        """Returns a boolean for each node of some shards."""
        chosen = self._shards[shards.start : shards.stop]
        return np.concatenate([node_set.read(shard, ["split"])[0].to_numpy() == TRAIN for node_set, shard in chosen])

    def edges(self, shard: int) -> Iterator[Edges]:
        """Streams the in-edges of a shard's nodes, relation after relation."""
        node_set, own_number = self._shards[shard]
        for edge_set in self._graph.edges_into(node_set.type):
            for dst, src, _ in edge_set.read(own_number):
                yield Edges(dst + self.firsts[node_set.type], src + self.firsts[edge_set.src.type], {})
