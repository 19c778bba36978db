"""The in-edges of a range of nodes in compressed sparse column (CSC) form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from partitioning.formats.graph import TIME
from pipeline import kernels
from pipeline.runtime.exchange import Addressed
from pipeline.stores.book import PartitionBook
from pipeline.stores.mapped_arrays import release

EDGES_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 24}


@dataclass(frozen=True)
class Adjacency:
    """Neighbour lists: node `first + i` aggregates from the sources `indices[indptr[i] : indptr[i + 1]]`.

    If the edges have times, each list is sorted by time, so that the edges before any time are a prefix of it.
    Otherwise it is sorted by source.

    Attributes:
        first: The graph-wide number of the first destination node.
        indptr: [nodes + 1] int64, which PyG calls `colptr`.
        indices: [edges] int32 graph-wide numbers of the sources, which PyG calls `row`.
        edata: The edges' attributes, each [edges, ...] in the order of `indices`.
    """

    first: int
    indptr: Tensor
    indices: Tensor
    edata: dict[str, Tensor] = field(default_factory=dict)

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.indptr, self.indices, *self.edata.values()))

    def degrees(self) -> Tensor:
        return self.indptr.diff()

    def max_degree(self) -> int:
        return int(self.degrees().max()) if self.num_nodes else 0

    def count_visible(self, nodes: Tensor, times: Tensor | None) -> Tensor:
        """Returns how many edges each node has, or had before its time. The result is on the nodes' device."""
        device = self.indptr.device
        rows = nodes.to(device) - self.first
        starts = self.indptr.index_select(0, rows)
        counts = self.indptr[1:].index_select(0, rows) - starts
        if times is not None and TIME in self.edata and len(self.indices):
            counts = kernels.on(device).count_before(starts, counts, self.edata[TIME], times.to(device))
        return counts.to(nodes.device)

    def to(self, device: torch.device) -> "Adjacency":
        edata = {name: values.to(device) for name, values in self.edata.items()}
        return Adjacency(self.first, self.indptr.to(device), self.indices.to(device), edata)

    def source_chunks(self) -> Iterator[Tensor]:
        """Yields `indices` a chunk at a time, and keeps only that chunk of a mapped file in memory."""
        for sources in self.indices.split(EDGES_AT_ONCE[self.indices.device.type]):
            yield sources
            release(sources)

    def edge_chunks(self, rows: slice | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yields the in-edges of some `rows`, or of all, in chunks: a slice of `indices`, and each edge's row."""
        indptr = self.indptr
        if rows is None:
            rows = slice(0, self.num_nodes)
        first_edge = int(indptr[rows.start])
        end_edge = int(indptr[rows.stop])
        chunk_size = EDGES_AT_ONCE[indptr.device.type]
        for start in range(first_edge, end_edge, chunk_size):
            stop = min(start + chunk_size, end_edge)
            outermost_edges = indptr.new_tensor([start, stop - 1])
            after_first_row, after_last_row = torch.searchsorted(indptr, outermost_edges, right=True).tolist()
            first_row = after_first_row - 1
            edges_per_row = indptr[first_row : after_last_row + 1].clamp(start, stop).diff()
            yield slice(start, stop), torch.repeat_interleave(edges_per_row) + first_row

    def slice(self, span: range) -> "Adjacency":
        """Returns the lists of a range of these nodes, without copying the edges."""
        indptr = self.indptr[span.start - self.first : span.stop - self.first + 1]
        start = int(indptr[0])
        stop = int(indptr[-1])
        edata = {name: values[start:stop] for name, values in self.edata.items()}
        return Adjacency(span.start, indptr - start, self.indices[start:stop], edata)

    def linked(self, nodes: Tensor, candidates: Tensor) -> Tensor:
        """Returns [nodes, candidates] booleans, on the nodes' device: which candidates are each node's neighbours.

        It must hold the nodes' lists, and those must be sorted by source.
        """
        if not len(self.indices):
            return nodes.new_zeros(len(nodes), len(candidates), dtype=torch.bool)
        device = self.indices.device
        rows = (nodes - self.first).to(device)
        is_linked: Tensor = kernels.on(device).linked(rows, candidates.to(device), self.indptr, self.indices)
        return is_linked.to(nodes.device)

    def transposed(self, book: PartitionBook) -> "Adjacency":
        """Returns the out-edges of the sources that this worker owns in `book`. A collective.

        Each worker sends its in-edges to their sources' owners. An edge travels as one integer, with the source in its
        upper 32 bits, so that a plain sort orders the edges by source and then by destination.
        """
        no_edges = torch.empty(0, dtype=torch.int64)
        received = [no_edges]
        for edges, rows in book.group.pad_to_longest(self.edge_chunks(), (slice(0), no_edges)):
            src = self.indices[edges].long()
            received += book.exchange.send(Addressed(book.owners(src), [src << 32 | rows + self.first]))
        packed_edges = torch.cat(received).sort().values
        span = book.own_span
        indptr = torch.searchsorted(packed_edges, torch.arange(span.start, span.stop + 1) << 32)
        return Adjacency(span.start, indptr, packed_edges.int())  # `int` keeps the lower 32 bits

    def edata_at(self, positions: Tensor) -> dict[str, Tensor]:
        """Gathers every attribute of the edges at `positions`, onto that tensor's device. With no edges, all are 0."""
        gathered = {}
        for name, values in self.edata.items():
            if len(self.indices):
                flat = values.index_select(0, positions.flatten().to(values.device))
                gathered[name] = flat.unflatten(0, positions.shape).to(positions.device)
            else:
                gathered[name] = values.new_zeros(*positions.shape, *values.shape[1:], device=positions.device)
        return gathered


def total_degrees(adjacencies: Iterable[Adjacency], span: range) -> Tensor:
    """Returns the in-degrees of a range of nodes, summed over the relations that lead to their type."""
    degrees = torch.zeros(len(span), dtype=torch.int64)
    for adjacency in adjacencies:
        degrees = degrees + adjacency.slice(span).degrees()
    return degrees
