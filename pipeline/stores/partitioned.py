"""The store for a graph that is too large for one machine.

Shapes: N destination nodes, K the fanout, P pairs of a destination node and a worker that owns some of its sources.
"""

from typing import Literal

import torch
from torch import Tensor

from partitioning.formats.graph import EdgeType, NodeType
from pipeline import kernels
from pipeline.runtime.block import Block
from pipeline.stores.store import FeatureTable, Seeds, Store
from pipeline.stores.worker import PartitionBook

Exchange = Literal["auto", "rows", "sums"]


class PartitionedStore(Store):
    """Each worker holds only the nodes that it owns, and asks the other owners about the rest, as in DistDGL."""

    partitioned = True
    exchange: Exchange = "auto"  # what `mean` asks the owners for; auto takes the smaller

    def local_seeds(self, seeds: Seeds) -> Seeds:
        """Returns the seeds that this worker owns. With a good partition, most of their neighbours are local too."""
        book = self.books[seeds.node_type]
        return seeds[book.owners(seeds.nodes) == book.group.rank]

    def sample(self, edge_type: EdgeType, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        book, attributes = self.books[edge_type[2]], list[str]()

        def serve(wanted: Tensor) -> list[Tensor]:
            block = self.samplers[edge_type](wanted.long(), fanout, key).to(self.device)
            attributes.extend(block.edata)
            return [torch.cat([block.counts[:, None], block.index], 1).int(), *block.edata.values()]

        packed, *edata = book.request(book.owners(nodes), [nodes.int()], serve)
        return Block(packed[:, 1:].long(), packed[:, 0].long(), dict(zip(attributes, edata, strict=True)))

    def gather(self, node_type: NodeType, nodes: Tensor) -> Tensor:
        return self.books[node_type].fetch(self.features[node_type].rows, nodes).float()

    def mean(self, node_type: NodeType, block: Block) -> Tensor:
        """Either fetches each remote neighbour's row once, or has the owners send one partial sum for each node."""
        book, table = self.books[node_type], self.features[node_type]
        coefficients, owners = kernels.mean_coefficients(block), book.owners(block.index)
        wanted, rank, workers = coefficients != 0, book.group.rank, book.group.size
        asks = torch.zeros(block.num_dst_nodes, workers + 1, dtype=torch.bool, device=self.device)
        row, owner = asks.scatter_(1, owners.where(wanted, workers), True)[:, :-1].nonzero().unbind(1)  # both [P]
        remote = wanted & (owners != rank)
        nodes, positions = block.index[remote].unique(return_inverse=True)
        if self._sums_are_smaller(book, table, int((owner != rank).sum()), len(nodes), block.index.shape[1]):
            arguments = [block.index[row].int(), coefficients[row] * (owners[row] == owner[:, None])]  # both [P, K]
            (sums,) = book.request(owner, arguments, lambda *received: [_local_sum(book, table, *received)])
            return sums.new_zeros(block.num_dst_nodes, sums.shape[1]).index_add_(0, row, sums)
        fetched = FeatureTable(book.fetch(table.rows, nodes), self.device)
        index = torch.zeros_like(block.index).masked_scatter_(remote, positions)
        local = _local_sum(book, table, block.index, coefficients * ~remote)
        return local + fetched.sum(index, coefficients * remote) if len(nodes) else local

    def _sums_are_smaller(self, book: PartitionBook, table: FeatureTable, pairs: int, nodes: int, fanout: int) -> bool:
        """Compares the bytes of both ways, added up over all workers, since those must agree on one."""
        if self.exchange != "auto":
            return self.exchange == "sums"
        width = table.rows.shape[1]
        as_sums, as_rows = pairs * (4 * width + 8 * fanout), nodes * (table.rows.element_size() * width + 4)
        return bool(book.group.all_reduce(torch.tensor(as_sums - as_rows)) < 0)


def _local_sum(book: PartitionBook, table: FeatureTable, index: Tensor, coefficients: Tensor) -> Tensor:
    """Sums this worker's own rows. Where `index` has another worker's node, its coefficient must be zero."""
    if not (span := book.own_span):
        return coefficients.new_zeros(len(index), table.rows.shape[1])
    return table.sum((index.long() - span.start).clamp_(0, len(span) - 1), coefficients)
