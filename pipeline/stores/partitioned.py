"""The store of a worker that holds only its own nodes, and asks the owners about the rest.

Shapes: N nodes that aggregate, K the fanout, W a row's width, P pairs of a node and an owner of its neighbours.
"""

from typing import Literal

import torch
from torch import Tensor

from pipeline.sampling.block import Block, Sampler
from pipeline.stores.owners import Owners
from pipeline.stores.table import FeatureTable

Exchange = Literal["auto", "rows", "sums"]


class PartitionedStore:
    def __init__(
        self, sampler: Sampler, table: FeatureTable, owners: Owners, max_degree: int, exchange: Exchange = "auto"
    ) -> None:
        """`sampler` and `table` are for this worker's nodes. `exchange` says what `reduce` asks the owners for."""
        self.device, self.max_degree, self.table = table.device, max_degree, table
        self._sampler, self._owners, self._group, self._exchange = sampler, owners, owners.group, exchange

    def share(self, nodes: Tensor) -> Tensor:
        """Its own, so that with well-cut parts most neighbours are its own too."""
        return nodes[self._owners.of(nodes) == self._group.rank]

    def sample(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        def answer(asked: Tensor) -> list[Tensor]:
            block = self._sampler(asked.long(), fanout, key).to(self.device)
            packed = torch.cat([block.counts[:, None], block.index], 1).int()
            return [packed] if block.weights is None else [packed, block.weights]

        packed, *weights = self._owners.ask(self._owners.of(nodes), [nodes.int()], answer)
        return Block(packed[:, 1:].long(), packed[:, 0].long(), weights[0] if weights else None)

    def gather(self, nodes: Tensor) -> Tensor:
        return self._fetch(nodes).float()

    def reduce(self, block: Block) -> Tensor:
        shares, owners = block.shares(), self._owners.of(block.index)
        wanted, rank = shares != 0, self._group.rank
        asked = torch.zeros(len(block), self._group.size + 1, dtype=torch.bool, device=self.device)
        row, owner = asked.scatter_(1, owners.where(wanted, self._group.size), True)[:, :-1].nonzero().unbind(1)
        remote = wanted & (owners != rank)
        nodes, places = block.index[remote].unique(return_inverse=True)
        if self._sums_are_smaller(int((owner != rank).sum()), len(nodes), block.index.shape[1]):
            questions = [block.index[row].int(), shares[row] * (owners[row] == owner[:, None])]  # both [P, K]
            (sums,) = self._owners.ask(owner, questions, lambda *asked: [self._sum_own(*asked)])
            return sums.new_zeros(len(block), sums.shape[1]).index_add_(0, row, sums)
        fetched, index = self._fetch(nodes), torch.zeros_like(block.index).masked_scatter_(remote, places)
        own = self._sum_own(block.index, shares * ~remote)
        return own + FeatureTable(fetched, self.device).sum(index, shares * remote) if len(nodes) else own

    def _sums_are_smaller(self, pairs: int, nodes: int, fanout: int) -> bool:
        """Over all workers, which must agree."""
        if self._exchange != "auto":
            return self._exchange == "sums"
        width, size = self.table.rows.shape[1], self.table.rows.element_size()
        return bool(self._group.sum_(torch.tensor(pairs * (4 * width + 8 * fanout) - nodes * (size * width + 4))) < 0)

    def _sum_own(self, index: Tensor, shares: Tensor) -> Tensor:
        """Where a node is not ours, its share is zero."""
        span = self._owners.span
        if not span:
            return shares.new_zeros(len(index), self.table.rows.shape[1])
        return self.table.sum((index.long() - span.start).clamp_(0, len(span) - 1), shares)

    def _fetch(self, nodes: Tensor) -> Tensor:
        return self._owners.fetch(self.table.rows, nodes)
