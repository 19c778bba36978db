"""Remote procedure calls among all workers at once, in two collectives: one for the questions and one for the replies.

A question is a table, each of whose rows is addressed to one worker. All columns travel together, as bytes.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.runtime.messages import Messenger, as_bytes
from pipeline.runtime.process_group import ProcessGroup


class Addressed(NamedTuple):
    """A table whose row i goes to the worker `ranks[i]`. Its columns are tensors of any dtype and row shape."""

    ranks: Tensor
    columns: list[Tensor]


class _Route(NamedTuple):
    """The way that one table's rows took, which their replies take back."""

    order: Tensor  # the permutation that sorts the rows by rank
    sent: list[int]  # the number of rows that went to each worker
    received: list[int]  # and that came from each


class Exchange:
    """Sends rows to the workers that they are addressed to. Both public methods are collectives."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self._messenger = Messenger(group)

    def send(self, table: Addressed) -> list[Tensor]:
        """Returns the columns of the rows that are addressed to this worker, by sender and then in the order given."""
        if self.group.size == 1:
            return table.columns
        if not all(column.is_cuda for column in table.columns):
            (columns,), _ = self._deliver([table], topic=None)
            return columns
        # Only the counts go through the host. The rows, such as gradients, go from GPU to GPU.
        order = table.ranks.argsort(stable=True)
        sent = table.ranks.bincount(minlength=self.group.size).cpu()
        one_each = [1] * self.group.size
        received = self.group.all_to_all(sent, one_each, one_each)
        return [self.group.all_to_all(column[order], sent.tolist(), received.tolist()) for column in table.columns]

    def request(
        self, questions: list[Addressed], serve: Callable[..., list[list[Tensor]]], topic: Hashable = None
    ) -> list[list[Tensor]]:
        """Asks other workers about some rows, and answers what they ask this one.

        Args:
            questions: The tables to send.
            serve: Is called once on every worker, with one argument for each table: the columns that have arrived.
                It returns for each table any number of columns, with one row for each row that has arrived.
            topic: Names requests of similar sizes. Those after the first then usually take one collective less.

        Returns:
            For each table, the columns of the replies to it, in the order of its rows.
        """
        if self.group.size == 1:
            return serve(*(table.columns for table in questions))
        received, routes = self._deliver(questions, topic)
        replies = serve(*received)

        # Every worker knows how many rows it has asked about, so the replies need no sizes.
        columns = [column for reply in replies for column in reply]
        column_routes = [route for route, reply in zip(routes, replies, strict=True) for _ in reply]
        rows_served = [route.received for route in column_routes]
        rows_asked = [route.sent for route in column_routes]
        outgoing = _pack(columns, rows_served)
        send_sizes = [sum(map(len, pieces)) for pieces in outgoing]
        receive_sizes = [sum(sizes) for sizes in _byte_sizes(columns, rows_asked)]
        data = torch.cat([piece for pieces in outgoing for piece in pieces])
        data = self.group.all_to_all(data, send_sizes, receive_sizes)

        answers = []
        for column, route in zip(_unpack(data, columns, rows_asked), column_routes, strict=True):
            answers.append(torch.empty_like(column).index_copy_(0, route.order.to(column.device), column))
        return _regroup(answers, replies)

    def _deliver(self, tables: list[Addressed], topic: Hashable) -> tuple[list[list[Tensor]], list[_Route]]:
        """Sends the tables through host memory, and returns those received, with each column on its device again.

        The message to each worker starts with its number of rows of each table, which is followed by the columns.
        """
        num_workers = self.group.size
        orders = [table.ranks.short().argsort(stable=True) for table in tables]
        # [workers, tables]
        rows_sent = torch.stack([table.ranks.bincount(minlength=num_workers) for table in tables], 1).cpu()
        table_of_column = [number for number, table in enumerate(tables) for _ in table.columns]
        columns = [column[order].cpu() for table, order in zip(tables, orders, strict=True) for column in table.columns]
        one_each = [1] * num_workers
        outgoing = _pack([rows_sent, *columns], [one_each, *rows_sent.T[table_of_column].tolist()])

        messages = self._messenger.exchange([torch.cat(pieces) for pieces in outgoing], topic)

        header_bytes = 8 * len(tables)
        headers = torch.cat([message[:header_bytes] for message in messages])
        rows_received = headers.view(torch.int64).view_as(rows_sent)
        data = torch.cat([message[header_bytes:] for message in messages])
        arrived = _unpack(data, columns, rows_received.T[table_of_column].tolist())
        devices = [column.device for table in tables for column in table.columns]
        arrived = [column.to(device) for column, device in zip(arrived, devices, strict=True)]
        routes = list(map(_Route, orders, rows_sent.T.tolist(), rows_received.T.tolist()))
        return _regroup(arrived, [table.columns for table in tables]), routes


def _regroup(columns: list[Tensor], like: list[list[Tensor]]) -> list[list[Tensor]]:
    """Cuts a flat list of columns into tables, with as many columns each as those of `like`."""
    remaining = iter(columns)
    return [[next(remaining) for _ in table] for table in like]


def _byte_sizes(columns: list[Tensor], row_counts: list[list[int]]) -> list[list[int]]:
    """Returns [worker][column] bytes, given [column][worker] rows."""
    bytes_per_row = [math.prod(column.shape[1:]) * column.element_size() for column in columns]
    return [
        [row_bytes * rows for row_bytes, rows in zip(bytes_per_row, rows_of_worker, strict=True)]
        for rows_of_worker in zip(*row_counts, strict=True)
    ]


def _pack(columns: list[Tensor], row_counts: list[list[int]]) -> list[tuple[Tensor, ...]]:
    """Cuts columns into [worker][column] pieces of bytes, given [column][worker] rows."""
    sizes_by_column = zip(*_byte_sizes(columns, row_counts), strict=True)
    pieces_by_column = [as_bytes(column).split(sizes) for column, sizes in zip(columns, sizes_by_column, strict=True)]
    return list(zip(*pieces_by_column, strict=True))


def _unpack(data: Tensor, like: list[Tensor], row_counts: list[list[int]]) -> list[Tensor]:
    """Joins the pieces that `_pack` made on all workers into columns, with the dtypes and row shapes of `like`."""
    pieces = data.split([size for sizes in _byte_sizes(like, row_counts) for size in sizes])
    columns = [column.new_empty(sum(rows), *column.shape[1:]) for column, rows in zip(like, row_counts, strict=True)]
    for number, column in enumerate(columns):
        torch.cat(pieces[number :: len(like)], out=as_bytes(column))
    return columns
