"""The store of a worker that holds every node it is asked about."""

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.group import Group
from pipeline.sampling.block import Block, Sampler


class ReplicatedStore:
    def __init__(self, sampler: Sampler, table: Tensor, group: Group, device: torch.device, max_degree: int) -> None:
        self.max_degree = max_degree
        self.device, self._sampler, self._table, self._group = device, sampler, table, group

    def share(self, nodes: Tensor) -> Tensor:
        return nodes.tensor_split(self._group.size)[self._group.rank]

    def sample(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        return self._sampler(nodes, fanout, key).to(self.device)

    def gather(self, nodes: Tensor) -> Tensor:
        return self._sum(nodes[:, None], torch.ones(len(nodes), 1, device=nodes.device))

    def reduce(self, block: Block) -> Tensor:
        return self._sum(block.index, block.shares())

    def _sum(self, index: Tensor, shares: Tensor) -> Tensor:
        return kernels.on(self._table.device).sum_rows(self._table, index, shares)
