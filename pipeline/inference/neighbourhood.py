"""Finds the nodes and edges that some nodes' embeddings depend on, hop by hop, with each worker holding its own."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inference.scratch import Scratch
from pipeline.stores import Adjacency, PartitionBook, release

_MOST = 0.5  # of the nodes: if more are needed, taking all is cheaper than copying those
_EDGES_FOR_ALL = 4  # with so many edges for each node of the graph, most nodes are sources, and nobody need check


class Hop(NamedTuple):
    """All in-edges of the nodes that one layer computes. Its destinations are among its sources."""

    adjacency: Adjacency
    book: PartitionBook  # by which `adjacency` numbers the sources
    src_rows: Tensor  # which of the worker's own nodes are sources, as sorted rows of its span
    dst_rows: Tensor


def needed_hops(own: Adjacency, book: PartitionBook, wanted: Tensor | None, layers: int, scratch: Scratch) -> list[Hop]:
    """Returns a hop for each layer, input first, for the sorted rows `wanted` or else for all nodes. A collective.

    The last hop may have more destinations than were wanted. A hop that is the whole graph is always the same object.
    """
    every, group = torch.arange(own.num_nodes), book.group
    whole, hops = Hop(own, book, every, every), list[Hop]()
    rows = None if wanted is None or group.total(len(wanted)) > _MOST * book.num_nodes else wanted
    while rows is not None and len(hops) < layers:
        edges = _take(own, rows, scratch)
        sources = (
            None if group.total(len(edges.indices)) > _EDGES_FOR_ALL * book.num_nodes else _sources(edges, rows, book)
        )
        if sources is None or group.total(len(sources)) > _MOST * book.num_nodes:
            hops.insert(0, Hop(edges, book, every, rows))
            break
        hops.insert(0, Hop(edges, _renumber(edges, sources, book), sources, rows))
        rows = sources
    return [whole] * (layers - len(hops)) + hops


def _take(own: Adjacency, rows: Tensor, scratch: Scratch) -> Adjacency:
    """Returns a copy of some rows' neighbour lists."""
    indptr = F.pad(own.degrees()[rows].cumsum(0), (1, 0))
    columns = [own.indices, *own.edata.values()]
    copies = [scratch.zeros(int(indptr[-1]), dtype=column.dtype) for column in columns]
    taken, shifts = (
        Adjacency(0, indptr, copies[0], dict(zip(own.edata, copies[1:], strict=True))),
        own.indptr[rows] - indptr[:-1],
    )
    for edges, dst in taken.edge_chunks():
        positions = shifts.index_select(0, dst) + torch.arange(edges.start, edges.stop)
        for column, copy in zip(columns, copies, strict=True):
            torch.index_select(column, 0, positions, out=copy[edges])
            release(column[int(positions[0]) : int(positions[-1])])
    return taken


def _sources(edges: Adjacency, rows: Tensor, book: PartitionBook) -> Tensor:
    """Returns `rows`, and those of this worker's rows that any worker's `edges` come from."""
    needed = torch.zeros(len(book.own_span), dtype=torch.bool).index_fill_(0, rows, True)
    for sources in book.group.in_step(edges.source_chunks(), edges.indices[:0]):
        needed[book.send(sources)] = True
    return needed.nonzero().flatten()


def _renumber(edges: Adjacency, sources: Tensor, book: PartitionBook) -> PartitionBook:
    """Numbers all workers' `sources` from 0, in their order. Rewrites `edges` to match, and returns the new book."""
    offsets = [0, *itertools.accumulate(book.group.all_gather_int(len(sources)))]
    smaller = PartitionBook(list(itertools.starmap(range, itertools.pairwise(offsets))), book.group)
    numbers = torch.zeros(len(book.own_span), dtype=torch.int32)
    numbers[sources] = torch.arange(smaller.own_span.start, smaller.own_span.stop, dtype=torch.int32)
    for chunk in book.group.in_step(edges.source_chunks(), edges.indices[:0]):
        chunk.copy_(book.fetch(numbers, chunk))
    return smaller
