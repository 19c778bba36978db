"""The store for a graph that fits one machine."""

from dataclasses import replace

from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.block import Block, is_mostly_padding
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import When
from pipeline.stores import Seeds, Store
from pipeline.stores.features import Bags


class ReplicatedStore(Store):
    """Every worker holds the whole graph, so that loading a batch needs no communication."""

    def assign(self, seeds: Seeds, places: Tensor, batch_sizes: Tensor) -> Tensor:
        """Gives each worker an equal slice of every batch."""
        return places * self.books[seeds.node_type].group.size // batch_sizes

    def sample(
        self,
        edge_type: EdgeType,
        nodes: Tensor,
        fanout: int,
        key: Tensor,
        assigned: bool = False,
        when: When | None = None,
    ) -> Block:
        return self.samplers[edge_type](nodes, fanout, key, when).to(self.device)

    def sample_compact(
        self, edge_type: EdgeType, nodes: Tensor, fanout: int, key: Tensor, assigned: bool, when: When | None
    ) -> Block:
        """Counts the edges first, so that the padding is never made."""
        adjacency = self.samplers[edge_type].adjacency
        counts = adjacency.count_visible(nodes, when.times if when else None).clamp_(max=fanout)
        if not is_mostly_padding(counts, fanout):
            return self.sample(edge_type, nodes, fanout, key, assigned, when)
        rows = counts.nonzero().flatten()
        if when:
            when = When(when.times[rows], None if when.keys is None else when.keys[rows], when.recent)
        widest = max(int(counts.max()), 1)  # below the fanout, every node gets all its edges either way
        return replace(self.sample(edge_type, nodes[rows], widest, key, assigned, when), dst_rows=rows)

    def read(self, node_type: NodeType, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        return self.features[node_type].read(nodes, bags)
