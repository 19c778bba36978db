"""Finds the nodes and edges that some nodes' embeddings depend on, hop by hop, with each worker holding its own."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline.inference.scratch import Scratch
from pipeline.stores import Adjacency, PartitionBook, release

_MOST = 0.5  # of the nodes: if more are needed, taking all is cheaper than copying those
_EDGES_FOR_ALL = 4  # with so many edges for each node of the graph, most nodes are sources, and nobody need check


class Hop(NamedTuple):
    """All in-edges of the nodes that one layer computes. Its destinations are among its sources."""

    edges: dict[EdgeType, Adjacency]
    books: dict[NodeType, PartitionBook]  # by which `edges` number the sources
    src_rows: dict[NodeType, Tensor]  # which of the worker's own nodes are sources, as sorted rows of its span
    dst_rows: dict[NodeType, Tensor]


def needed_hops(
    by_layer: Sequence[Mapping[EdgeType, Adjacency]],
    books: Mapping[NodeType, PartitionBook],
    wanted: Mapping[NodeType, Tensor | None],
    scratch: Scratch,
) -> list[Hop]:
    """Returns a hop for each layer, input first. `wanted` has sorted rows of some types, or None for all. A collective.

    `by_layer` has the in-edges that each reads, of all own nodes. The last hop may have more destinations than were
    wanted. Where a hop has all edges of a type, they are not copied.
    """
    every, hops = {name: torch.arange(len(book.own_span)) for name, book in books.items()}, list[Hop]()

    def few_or_every(name: NodeType, rows: Tensor | None) -> Tensor:
        many = rows is None or books[name].group.total(len(rows)) > _MOST * books[name].num_nodes
        return every[name] if rows is None or many else rows

    rows = {name: few_or_every(name, each) for name, each in wanted.items()}
    for own in reversed(by_layer):
        edges = {
            each: adjacency if rows[each[2]] is every[each[2]] else _take(adjacency, rows[each[2]], scratch)
            for each, adjacency in own.items()
            if each[2] in rows
        }
        hop = Hop(edges, {}, {}, rows)
        for name in dict.fromkeys([*rows, *(each[0] for each in edges)]):
            book, from_here = books[name], [adjacency for each, adjacency in edges.items() if each[0] == name]
            takes_all = rows.get(name) is every[name] or any(
                edges[each] is own[each] for each in edges if each[0] == name
            )
            if (
                takes_all
                or book.group.total(sum(len(each.indices) for each in from_here)) > _EDGES_FOR_ALL * book.num_nodes
            ):
                sources = every[name]
            else:
                sources = few_or_every(name, _sources(from_here, rows.get(name, every[name][:0]), book))
            hop.src_rows[name] = sources
            hop.books[name] = book if sources is every[name] else _renumber(from_here, sources, book)
        hops.insert(0, hop)
        rows = hop.src_rows
    return hops


class CompactEdges(NamedTuple):
    """The edges of one type in a hop, without the nodes that they leave alone. None stands for all rows of the hop."""

    edges: Adjacency
    book: PartitionBook  # by which `edges` number the sources
    src_rows: Tensor | None
    dst_rows: Tensor | None


def compact_edges(edges: Adjacency, book: PartitionBook) -> CompactEdges:
    """Drops the destinations without edges, and the sources, wherever those are the majority. A collective."""
    group = book.group
    with_edges = edges.degrees().nonzero().flatten()
    dst_rows = None
    if group.total(len(with_edges)) <= _MOST * group.total(edges.num_nodes):
        dst_rows = with_edges
        edges = Adjacency(0, torch.cat([edges.indptr[dst_rows], edges.indptr[-1:]]), edges.indices, edges.edata)
    if group.total(len(edges.indices)) > _EDGES_FOR_ALL * book.num_nodes:
        return CompactEdges(edges, book, None, dst_rows)
    src_rows = _sources([edges], with_edges[:0], book)
    if group.total(len(src_rows)) > _MOST * book.num_nodes:
        return CompactEdges(edges, book, None, dst_rows)
    edges = replace(edges, indices=edges.indices.clone())
    return CompactEdges(edges, _renumber([edges], src_rows, book), src_rows, dst_rows)


def _take(own: Adjacency, rows: Tensor, scratch: Scratch) -> Adjacency:
    """Returns a copy of some rows' neighbour lists."""
    indptr = F.pad(own.degrees()[rows].cumsum(0), (1, 0))
    columns = [own.indices, *own.edata.values()]
    copies = [scratch.zeros(int(indptr[-1]), *column.shape[1:], dtype=column.dtype) for column in columns]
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


def _source_chunks(edges: list[Adjacency], book: PartitionBook) -> Iterator[Tensor]:
    """Yields the sources of some edges a piece at a time, and as many pieces on every worker."""
    for each in edges:
        yield from book.group.pad_to_longest(each.source_chunks(), each.indices[:0])


def _sources(edges: list[Adjacency], rows: Tensor, book: PartitionBook) -> Tensor:
    """Returns `rows`, and those of this worker's rows that any worker's `edges` come from."""
    needed = torch.zeros(len(book.own_span), dtype=torch.bool).index_fill_(0, rows, True)
    for sources in _source_chunks(edges, book):
        needed[book.send(sources)] = True
    return needed.nonzero().flatten()


def _renumber(edges: list[Adjacency], sources: Tensor, book: PartitionBook) -> PartitionBook:
    """Numbers all workers' `sources` from 0, in their order. Rewrites `edges` to match, and returns the new book."""
    offsets = [0, *itertools.accumulate(book.group.all_gather_int(len(sources)))]
    smaller = PartitionBook(list(itertools.starmap(range, itertools.pairwise(offsets))), book.group)
    numbers = torch.zeros(len(book.own_span), dtype=torch.int32)
    numbers[sources] = torch.arange(smaller.own_span.start, smaller.own_span.stop, dtype=torch.int32)
    for chunk in _source_chunks(edges, book):
        chunk.copy_(book.fetch(numbers, chunk))
    return smaller
