"""The partition book: which worker owns which nodes, and how to ask the owners."""

from collections.abc import Mapping

import torch
from torch import Tensor

from partitioning.formats.graph import NodeSet
from partitioning.formats.types import NodeType
from pipeline.runtime.exchange import Addressed, Exchange
from pipeline.runtime.process_group import ProcessGroup


def own_shards(node_set: NodeSet, rank: int, num_workers: int) -> range:
    """Returns the shards that the worker of `rank` owns. With more workers than shards, some own none."""
    num_shards = len(node_set.shards)
    return range(num_shards * rank // num_workers, num_shards * (rank + 1) // num_workers)


def held_shards(node_set: NodeSet, books: Mapping[NodeType, "PartitionBook"] | None) -> range:
    """Returns all shards, or with `books` only this worker's own."""
    if not books:
        return node_set.shards
    group = books[node_set.type].group
    return own_shards(node_set, group.rank, group.size)


class PartitionBook:
    """Maps the nodes of one type to the workers that own them, as DistDGL's class of that name does.

    Attributes:
        spans: Each worker's range of node numbers, by rank. A range may be empty.
        own_span: This worker's range.
        group: The workers.
        exchange: Carries questions to the owners.
    """

    def __init__(self, spans: list[range], group: ProcessGroup) -> None:
        self.spans = spans
        self.own_span = spans[group.rank]
        self.group = group
        self.exchange = Exchange(group)
        self._span_ends = torch.tensor([span.stop for span in spans])

    @property
    def num_nodes(self) -> int:
        return self.spans[-1].stop

    def owners(self, nodes: Tensor) -> Tensor:
        """Returns the rank of the worker that owns each node."""
        return torch.bucketize(nodes.contiguous(), self._span_ends.to(nodes.device), right=True)

    def to_owners(self, nodes: Tensor) -> Addressed:
        """Returns the nodes as a table of one column, with each row addressed to its node's owner."""
        if self.group.size == 1:  # a lone worker never reads the ranks, so they are not computed
            return Addressed(nodes, [nodes.int()])
        return Addressed(self.owners(nodes), [nodes.int()])

    def send(self, nodes: Tensor) -> Tensor:
        """Sends nodes to their owners, and returns those that arrive here, as rows of `own_span`. A collective."""
        (received,) = self.exchange.send(self.to_owners(nodes))
        return received - self.own_span.start

    def fetch(self, table: Tensor, nodes: Tensor) -> Tensor:
        """Looks up rows of a table that is spread over the workers. A collective.

        Args:
            table: This worker's part, with a row for each node of `own_span`.
            nodes: Any nodes, whoever owns them.

        Returns:
            A row for each of `nodes`, on their device.
        """

        def serve(question: list[Tensor]) -> list[list[Tensor]]:
            (wanted_nodes,) = question
            rows = (wanted_nodes - self.own_span.start).to(table.device)
            return [[table.index_select(0, rows).to(nodes.device)]]

        (reply,) = self.exchange.request([self.to_owners(nodes)], serve)
        return reply[0]
