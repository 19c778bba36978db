"""The partition book: which worker owns which nodes, and how to ask the owners."""

from collections.abc import Mapping

import torch
from torch import Tensor

from partitioning.formats.graph import NodeSet
from partitioning.formats.types import NodeType
from pipeline.runtime.exchange import Addressed, Exchange
from pipeline.runtime.process_group import ProcessGroup


def own_shards(node_set: NodeSet, rank: int, workers: int) -> range:
    """Returns the shards that a worker owns. With more workers than shards, some own none."""
    return range(len(node_set.shards) * rank // workers, len(node_set.shards) * (rank + 1) // workers)


def held_shards(node_set: NodeSet, books: Mapping[NodeType, "PartitionBook"] | None) -> range:
    """Returns all shards, or with `books` this worker's own."""
    if not books:
        return node_set.shards
    return own_shards(node_set, books[node_set.type].group.rank, books[node_set.type].group.size)


class PartitionBook:
    """Maps the nodes of one type to the workers that own them, as DistDGL's does.

    `spans` has each worker's range of nodes, which may be empty.
    """

    def __init__(self, spans: list[range], group: ProcessGroup) -> None:
        self.group, self.spans, self.own_span, self.exchange = group, spans, spans[group.rank], Exchange(group)
        self._ends = torch.tensor([span.stop for span in spans])

    @property
    def num_nodes(self) -> int:
        return self.spans[-1].stop

    def owners(self, nodes: Tensor) -> Tensor:
        """Returns the rank of the worker that owns each node."""
        return torch.bucketize(nodes.contiguous(), self._ends.to(nodes.device), right=True)

    def to_owners(self, nodes: Tensor) -> Addressed:
        """Returns nodes as a table of one column, with each addressed to its owner."""
        return Addressed(self.owners(nodes) if self.group.size > 1 else nodes, [nodes.int()])

    def send(self, nodes: Tensor) -> Tensor:
        """Sends nodes to their owners, and returns those that arrive here, as rows of `own_span`. A collective."""
        return self.exchange.send(self.to_owners(nodes))[0] - self.own_span.start

    def fetch(self, table: Tensor, nodes: Tensor) -> Tensor:
        """Returns the rows of any `nodes`, given that each worker's `table` has those of its own. A collective."""

        def serve(wanted: list[Tensor]) -> list[list[Tensor]]:
            return [[table.index_select(0, (wanted[0] - self.own_span.start).to(table.device)).to(nodes.device)]]

        return self.exchange.request([self.to_owners(nodes)], serve)[0][0]
