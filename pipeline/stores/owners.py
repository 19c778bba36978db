"""Which worker owns which nodes, and how to ask an owner about them."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.group import Group


class Owners:
    def __init__(self, spans: list[range], group: Group) -> None:
        """`spans` are each worker's nodes: consecutive, and perhaps none."""
        self.group, self.spans, self.span = group, spans, spans[group.rank]
        self._ends = torch.tensor([span.stop for span in spans])

    def of(self, nodes: Tensor) -> Tensor:
        return torch.bucketize(nodes.contiguous(), self._ends.to(nodes.device), right=True)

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
        """A collective: the rows of any nodes, on their device, where each worker's `table` has those of its own."""

        def answer(asked: Tensor) -> list[Tensor]:
            return [table.index_select(0, (asked - self.span.start).to(table.device)).to(nodes.device)]

        return answer(nodes)[0] if self.group.size == 1 else self.ask(self.of(nodes), [nodes.int()], answer)[0]
