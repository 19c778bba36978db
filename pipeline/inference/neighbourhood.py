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


class FullHop(NamedTuple):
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
) -> list[FullHop]:
    """Returns a hop for each layer, input first. A collective.

    The last hop may have more destinations than were wanted. Where a hop has all edges of a type, they are not copied.

    Args:
        by_layer: The in-edges of all own nodes that each layer reads.
        books: Which worker owns which nodes.
        wanted: For some types, sorted rows of the worker's own nodes, or None for all of them.
        scratch: Where copies of edges go.
    """
    all_rows = {node_type: torch.arange(len(book.own_span)) for node_type, book in books.items()}

    def few_or_all(node_type: NodeType, rows: Tensor | None) -> Tensor:
        book = books[node_type]
        if rows is None or book.group.total(len(rows)) > _MOST * book.num_nodes:
            return all_rows[node_type]
        return rows

    def has_all(rows: Mapping[NodeType, Tensor], node_type: NodeType) -> bool:
        return rows.get(node_type) is all_rows[node_type]

    hops: list[FullHop] = []
    dst_rows = {node_type: few_or_all(node_type, rows) for node_type, rows in wanted.items()}
    for own in reversed(by_layer):
        hop = FullHop(edges={}, books={}, src_rows={}, dst_rows=dst_rows)
        for edge_type, adjacency in own.items():
            dst_type = edge_type[2]
            if has_all(dst_rows, dst_type):
                hop.edges[edge_type] = adjacency
            elif dst_type in dst_rows:
                hop.edges[edge_type] = _take(adjacency, dst_rows[dst_type], scratch)
        for src_type in dict.fromkeys([*dst_rows, *(edge_type[0] for edge_type in hop.edges)]):
            book = books[src_type]
            edge_types = [edge_type for edge_type in hop.edges if edge_type[0] == src_type]
            out_edges = [hop.edges[edge_type] for edge_type in edge_types]
            # Edges that were not copied cannot be renumbered.
            needs_all = has_all(dst_rows, src_type) or any(has_all(dst_rows, dst) for _, _, dst in edge_types)
            if needs_all or _reach_most_nodes(out_edges, book):
                sources = all_rows[src_type]
            else:
                also_destinations = dst_rows.get(src_type, all_rows[src_type][:0])
                sources = few_or_all(src_type, _sources(out_edges, also_destinations, book))
            hop.src_rows[src_type] = sources
            hop.books[src_type] = book if sources is all_rows[src_type] else _renumber(out_edges, sources, book)
        hops.insert(0, hop)
        dst_rows = hop.src_rows
    return hops


def _reach_most_nodes(adjacencies: list[Adjacency], book: PartitionBook) -> bool:
    """Returns whether all workers' edges are so many that their sources need not be counted. A collective."""
    edges = book.group.total(sum(len(adjacency.indices) for adjacency in adjacencies))
    return edges > _EDGES_FOR_ALL * book.num_nodes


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
    if _reach_most_nodes([edges], book):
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
    taken = Adjacency(0, indptr, copies[0], dict(zip(own.edata, copies[1:], strict=True)))
    shifts = own.indptr[rows] - indptr[:-1]
    for edges, dst in taken.edge_chunks():
        positions = shifts.index_select(0, dst) + torch.arange(edges.start, edges.stop)
        for column, copy in zip(columns, copies, strict=True):
            torch.index_select(column, 0, positions, out=copy[edges])
            release(column[int(positions[0]) : int(positions[-1])])
    return taken


def _source_chunks(edges: list[Adjacency], book: PartitionBook) -> Iterator[Tensor]:
    """Yields the sources of some edges a piece at a time, and as many pieces on every worker."""
    for adjacency in edges:
        yield from book.group.pad_to_longest(adjacency.source_chunks(), adjacency.indices[:0])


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
