"""The store of a worker that holds every node it is asked about."""

from torch import Tensor

from pipeline.group import Group
from pipeline.sampling.block import Block, Sampler
from pipeline.stores.table import FeatureTable


class ReplicatedStore:
    def __init__(self, sampler: Sampler, table: FeatureTable, group: Group, max_degree: int) -> None:
        self.device, self.max_degree, self.table = table.device, max_degree, table
        self.sampler, self._group = sampler, group

    def share(self, nodes: Tensor) -> Tensor:
        return nodes.tensor_split(self._group.size)[self._group.rank]

    def sample(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        return self.sampler(nodes, fanout, key).to(self.device)

    def gather(self, nodes: Tensor) -> Tensor:
        return self.table.gather(nodes)

    def reduce(self, block: Block) -> Tensor:
        return self.table.sum(block.index, block.shares())
