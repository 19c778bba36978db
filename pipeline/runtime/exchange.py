"""Remote procedure calls among all workers at once, in two collectives: one for the questions and one for the replies.

An all-to-all must know each message's size beforehand, which would take a third collective. So a message travels in an
envelope whose size both ends derive from their earlier messages on the same topic. Only if one does not fit is the
rest sent after it.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.runtime.process_group import ProcessGroup

_HEADER = 16  # bytes: the message's length, and whether any message of its sender overflows
_SPARE_FRACTION, _SPARE_BYTES = 0.25, 256  # an envelope's room beyond the longest message so far


class Addressed(NamedTuple):
    """A table whose row i goes to the worker `ranks[i]`. Its columns are tensors of any type and row shape."""

    ranks: Tensor
    columns: list[Tensor]


class _Route(NamedTuple):
    """The way that one table's rows took, which their replies take back."""

    order: Tensor  # that sorts the rows by rank
    sent: list[int]  # rows, to each worker
    received: list[int]  # from each


class Exchange:
    """Sends rows to the workers that they are addressed to. Both public methods are collectives."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self._room: dict[Hashable, Tensor] = {}  # by topic: [to or from, worker] bytes

    def send(self, table: Addressed) -> list[Tensor]:
        """Returns the columns of the rows that are addressed to this worker, by sender and then in the order given."""
        if self.group.size == 1:
            return table.columns
        if not all(column.is_cuda for column in table.columns):
            return self._deliver([table], None)[0][0]
        # Only the counts go through the host. The rows, such as gradients, go from GPU to GPU.
        order, ones = table.ranks.argsort(stable=True), [1] * self.group.size
        sent = table.ranks.bincount(minlength=self.group.size).cpu()
        received = self.group.all_to_all(sent, ones, ones)
        return [self.group.all_to_all(column[order], sent.tolist(), received.tolist()) for column in table.columns]

    def request(
        self, questions: list[Addressed], serve: Callable[..., list[list[Tensor]]], topic: Hashable = None
    ) -> list[list[Tensor]]:
        """Sends each table of `questions`, and returns for each the columns of its replies, in the order of its rows.

        Every worker calls `serve` with the columns that it has received of each table. That returns, for each table,
        any number of columns with a row for each row received. Requests of one `topic` should be of similar sizes.
        """
        if self.group.size == 1:
            return serve(*(table.columns for table in questions))
        received, routes = self._deliver(questions, topic)
        replies = serve(*received)
        columns = [column for reply in replies for column in reply]
        back = [route for route, reply in zip(routes, replies, strict=True) for _ in reply]
        pieces, counts = _pack(columns, [route.received for route in back]), [route.sent for route in back]
        sizes = [sum(map(len, of_worker)) for of_worker in pieces]
        data = torch.cat([piece for of_worker in pieces for piece in of_worker])
        data = self.group.all_to_all(data, sizes, list(map(sum, _sizes(columns, counts))))
        answers = iter(
            torch.empty_like(column).index_copy_(0, route.order.to(column.device), column)
            for column, route in zip(_unpack(data, columns, counts), back, strict=True)
        )
        return [[next(answers) for _ in reply] for reply in replies]

    def _deliver(self, tables: list[Addressed], topic: Hashable) -> tuple[list[list[Tensor]], list[_Route]]:
        """Sends the tables through host memory, and returns those received, with each column on its device again."""
        orders = [table.ranks.short().argsort(stable=True) for table in tables]
        sent = torch.stack([table.ranks.bincount(minlength=self.group.size) for table in tables], 1).cpu()
        numbers = [number for number, table in enumerate(tables) for _ in table.columns]
        columns = [column[order].cpu() for table, order in zip(tables, orders, strict=True) for column in table.columns]
        pieces = _pack([sent, *columns], [[1] * self.group.size, *sent.T[numbers].tolist()])
        messages, counted = self._post(list(map(torch.cat, pieces)), topic), 8 * len(tables)
        received = torch.cat([message[:counted] for message in messages]).view(torch.int64).view_as(sent)
        data = torch.cat([message[counted:] for message in messages])
        arrived = iter(_unpack(data, columns, received.T[numbers].tolist()))
        return (
            [[next(arrived).to(column.device) for column in table.columns] for table in tables],
            [_Route(*route) for route in zip(orders, sent.T.tolist(), received.T.tolist(), strict=True)],
        )

    def _post(self, messages: list[Tensor], topic: Hashable) -> list[Tensor]:
        """Sends a message of bytes to each worker, and returns the one from each."""
        group, lengths = self.group, torch.tensor(list(map(len, messages)))
        room = self._room.get(topic, torch.zeros(2, group.size, dtype=torch.int64))
        headers = torch.stack([lengths, (lengths > room[0]).any().long().expand_as(lengths)], 1)
        (room_to, room_from), (sizes_to, sizes_from) = room.tolist(), (room + _HEADER).tolist()
        envelopes = torch.zeros(sum(sizes_to), dtype=torch.uint8)
        for envelope, header, message in zip(envelopes.split(sizes_to), headers, messages, strict=True):
            content = torch.cat([_as_bytes(header), message[: len(envelope) - _HEADER]])
            envelope[: len(content)] = content
        opened = group.all_to_all(envelopes, sizes_to, sizes_from).split(sizes_from)
        arriving, overflows = torch.cat([envelope[:_HEADER] for envelope in opened]).view(torch.int64).view(-1, 2).T
        received = [envelope[_HEADER:][:length] for envelope, length in zip(opened, arriving.tolist(), strict=True)]
        if overflows.any():
            rests = [message[sent:] for message, sent in zip(messages, room_to, strict=True)]
            sizes = (arriving - torch.tensor(room_from)).clamp(min=0).tolist()
            late = group.all_to_all(torch.cat(rests), list(map(len, rests)), sizes).split(sizes)
            received = [torch.cat(parts) for parts in zip(received, late, strict=True)]
        if topic is not None:
            needed = torch.stack([lengths, arriving]) * (1 + _SPARE_FRACTION) + _SPARE_BYTES
            self._room[topic] = room.maximum(needed.long())
        return received


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().contiguous().view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def _sizes(columns: list[Tensor], counts: list[list[int]]) -> list[list[int]]:
    """Returns [worker][column] bytes, given [column][worker] rows."""
    widths = [math.prod(column.shape[1:]) * column.element_size() for column in columns]
    return [[width * rows for width, rows in zip(widths, each, strict=True)] for each in zip(*counts, strict=True)]


def _pack(columns: list[Tensor], counts: list[list[int]]) -> list[tuple[Tensor, ...]]:
    """Cuts columns into [worker][column] pieces of bytes."""
    sizes = zip(*_sizes(columns, counts), strict=True)
    return list(zip(*(_as_bytes(column).split(each) for column, each in zip(columns, sizes, strict=True)), strict=True))


def _unpack(data: Tensor, like: list[Tensor], counts: list[list[int]]) -> list[Tensor]:
    """Joins the pieces that `_pack` made on all workers into columns, which have the types and row shapes of `like`."""
    pieces = data.split([size for of_worker in _sizes(like, counts) for size in of_worker])
    columns = [column.new_empty(sum(rows), *column.shape[1:]) for column, rows in zip(like, counts, strict=True)]
    for number, column in enumerate(columns):
        torch.cat(pieces[number :: len(like)], out=_as_bytes(column))
    return columns
