"""The store for a graph that fits one machine."""

from dataclasses import replace

from torch import Tensor

from partitioning.formats.graph import EdgeType, NodeType
from pipeline import kernels
from pipeline.runtime.block import Block
from pipeline.stores.store import Seeds, Store


class ReplicatedStore(Store):
    """Every worker holds the whole graph, so that loading a batch needs no communication."""

    def local_seeds(self, seeds: Seeds) -> Seeds:
        """Returns an equal slice of the batch."""
        group = self.books[seeds.node_type].group
        return replace(seeds, nodes=seeds.nodes.tensor_split(group.size)[group.rank])

    def sample(self, edge_type: EdgeType, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        return self.samplers[edge_type](nodes, fanout, key).to(self.device)

    def gather(self, node_type: NodeType, nodes: Tensor) -> Tensor:
        return self.features[node_type].gather(nodes)

    def mean(self, node_type: NodeType, block: Block) -> Tensor:
        return self.features[node_type].sum(block.index, kernels.mean_coefficients(block))
