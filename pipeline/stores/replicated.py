"""The store for a graph that fits one machine."""

from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import When
from pipeline.stores.features import Bags
from pipeline.stores.store import Seeds, Store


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

    def read(self, node_type: NodeType, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        return self.features[node_type].read(nodes, bags)
