"""The store for a graph that fits one machine."""

from dataclasses import replace

from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.block import Block, is_mostly_padding
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import When
from pipeline.stores.features import Bags
from pipeline.stores.seeds import Seeds
from pipeline.stores.store import Store


class ReplicatedStore(Store):
    """Every worker holds the whole graph, so that loading a batch needs no communication."""

    def assign(self, seeds: Seeds, positions: Tensor, batch_sizes: Tensor) -> Tensor:
        """Gives each worker an equal slice of every batch."""
        num_workers = self.books[seeds.node_type].group.size
        return positions * num_workers // batch_sizes

    def sample(
        self,
        edge_type: EdgeType,
        nodes: Tensor,
        fanout: int,
        key: Tensor,
        nodes_are_seeds: bool = False,
        when: When | None = None,
    ) -> Block:
        return self.samplers[edge_type](nodes, fanout, key, when).to(self.device)

    def sample_compact(
        self, edge_type: EdgeType, nodes: Tensor, fanout: int, key: Tensor, nodes_are_seeds: bool, when: When | None
    ) -> Block:
        """Counts the edges first, so that the padding is never allocated."""
        adjacency = self.samplers[edge_type].adjacency
        cutoffs = when.times if when else None
        counts = adjacency.count_visible(nodes, cutoffs).clamp_(max=fanout)
        if not is_mostly_padding(counts, fanout):
            return self.sample(edge_type, nodes, fanout, key, nodes_are_seeds=nodes_are_seeds, when=when)

        rows_with_edges = counts.nonzero().flatten()
        if when:
            when = when.select(rows_with_edges)
        # If no node reaches the fanout, a narrower block gives the same sample: every node gets all its edges.
        needed_fanout = max(int(counts.max()), 1)
        block = self.sample(
            edge_type, nodes[rows_with_edges], needed_fanout, key, nodes_are_seeds=nodes_are_seeds, when=when
        )
        return replace(block, dst_rows=rows_with_edges)

    def read(self, node_type: NodeType, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        return self.features[node_type].read(nodes, bags)
