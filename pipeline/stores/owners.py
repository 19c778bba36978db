"""Which worker owns which nodes, and how to ask an owner about them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from partitioning.graph import Graph
from pipeline.group import Group
from pipeline.stores.cache import as_tensor


class Owners:
    """Each worker owns a run of whole shards, which is empty if there are more workers than shards."""

    def __init__(self, graph: Graph, group: Group) -> None:
        cuts = [len(graph.shards) * rank // group.size for rank in range(group.size + 1)]
        self.group, self._graph = group, graph
        self.shards = range(cuts[group.rank], cuts[group.rank + 1])
        self.spans = [graph.span(range(cuts[rank], cuts[rank + 1])) for rank in range(group.size)]
        self.span = self.spans[group.rank]
        self._ends = torch.tensor([span.stop for span in self.spans])

    def of(self, nodes: Tensor) -> Tensor:
        return torch.bucketize(nodes, self._ends.to(nodes.device), right=True)

    def everywhere(self, column: str) -> Tensor:
        """A collective: a numeric column of the nodes' shards, for all nodes."""
        values = self._graph.read_column(self.shards, column).to_numpy()
        return self.group.concat(as_tensor(values.view(np.int64) if values.dtype == np.uint64 else values))

    def keys(self) -> Tensor:
        return self.everywhere("key")

    def ask(self, owners: Tensor, questions: list[Tensor], answer: Callable[..., list[Tensor]]) -> list[Tensor]:
        """A collective: sends row i of each of `questions` to `owners[i]`, and returns the answers in that order."""
        group = self.group
        order = torch.argsort(owners, stable=True)
        send = torch.bincount(owners, minlength=group.size).cpu()
        receive = group.exchange(send, [1] * group.size, [1] * group.size).tolist()
        asked = [group.exchange(rows[order], send.tolist(), receive) for rows in questions]
        answers = [group.exchange(rows, receive, send.tolist()) for rows in answer(*asked)]
        back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return [rows.index_select(0, back.to(rows.device)) for rows in answers]

    def fetch(self, table: Tensor, nodes: Tensor) -> Tensor:
        """A collective: the rows of any nodes, where each worker's `table` has those of its own."""
        nodes = nodes.to(table.device)

        def answer(asked: Tensor) -> list[Tensor]:
            return [table.index_select(0, asked - self.span.start)]

        return answer(nodes)[0] if self.group.size == 1 else self.ask(self.of(nodes), [nodes.int()], answer)[0]
