"""One layer's message passing over all in-edges of a worker's nodes, as DGL's full-neighbour blocks have them.

A *table* has one row for each source node, or each destination node, that this worker owns. A worker never holds more
than its own tables and one piece of another's, and no allocation grows with a node's degree.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from partitioning.formats.graph import WEIGHT
from pipeline.inference.grid import Grid
from pipeline.inference.scratch import Scratch
from pipeline.kernels import dense
from pipeline.nn.layer import LazyRows
from pipeline.runtime.block import Block
from pipeline.runtime.hashing import mix, top_bits
from pipeline.runtime.sparse import SparseRows
from pipeline.stores import Adjacency, PartitionBook, release

_CHUNK_VALUES = {"cpu": 1 << 21, "cuda": 1 << 26}
_SAMPLED_CHUNKS = 16  # the rows of a sample come this many chunks at a time
_MESSAGE_BYTES = {"cpu": 1 << 32, "cuda": 1 << 30}  # large, since the fewer chunks, the less often a row is fetched
_RANK_BITS = 38  # of an edge's hash in `stable_sample`, which leaves 25 for the row
_NO_ROWS = slice(0, 0)


@dataclass(eq=False)
class FullBlock:
    """Implements `pipeline.nn.layer.FullGraph`, which documents its operations.

    Edges and tables live where `scratch` does, and layers compute on `device`.
    """

    adjacency: Adjacency
    book: PartitionBook  # of the sources
    scratch: Scratch
    device: torch.device
    widths: list[int]  # of the tables that it will aggregate
    id_hashes: Callable[[], tuple[Tensor, Tensor]]  # reads those of the worker's sources and destinations
    quantizes_rows: bool = False  # to 16 bits, as sums move them along the edges
    one_type: bool = True  # its sources and destinations are of the same node type

    def __post_init__(self) -> None:
        self.num_nodes = self.adjacency.num_nodes
        self.degrees = self.adjacency.degrees()
        self._group = self.book.group

    @functools.cached_property
    def _grid(self) -> Grid:
        return Grid(self.adjacency, self.book, self.scratch, self.widths)

    def chunks(self, width: int, rows: range | None = None) -> Iterator[slice]:
        """Cuts some rows, or all destinations, into slices that are small enough to work on at `width` values a row."""
        rows = range(self.num_nodes) if rows is None else rows
        most_rows = max(_CHUNK_VALUES[self.device.type] // width, 1)
        step = 1 << (most_rows.bit_length() - 1)  # rounded down to a power of two
        return (slice(start, min(start + step, rows.stop)) for start in rows[::step])

    def materialize(self, rows: LazyRows, count: int, width: int, input_width: int) -> Tensor:
        """Computes `count` rows into a new table."""
        table = self.scratch.zeros(count, width)
        for chunk in self.chunks(max(width, input_width), range(count)):
            table[chunk] = rows(chunk)
        return table

    def read(self, table: Tensor) -> LazyRows:
        if isinstance(table, SparseRows):
            return lambda rows: table[rows] if table.device == self.device else dense(table[rows]).to(self.device)

        def read(rows: slice) -> Tensor:
            release(table[max(2 * rows.start - rows.stop, 0) : rows.start])  # the chunk before is done with
            return table[rows].to(self.device)

        return read

    def map(self, function: Callable[[Tensor], Tensor], table: Tensor, width: int) -> Tensor:
        return self.materialize(lambda rows: function(self.read(table)(rows)), len(table), width, table.shape[1])

    def mean(self, table: Tensor, edge_weights: Tensor | None = None) -> LazyRows:
        sums = self.read(self._grid.aggregate(table, edge_weights, "rounded sum" if self.quantizes_rows else "sum"))
        edge_weights = self.adjacency.edata.get(WEIGHT) if edge_weights is None else edge_weights
        totals = self.degrees if edge_weights is None else self._weighted_degrees(edge_weights)
        divisors = self.read(torch.where(totals > 0, totals, 1).float())
        return lambda rows: sums(rows) / divisors(rows)[:, None]

    def linear_of_mean(self, linear: nn.Linear, table: Tensor, edge_weights: Tensor | None = None) -> LazyRows:
        if linear.out_features < linear.in_features:
            return self.mean(self.map(linear, table, linear.out_features), edge_weights)
        mean = self.mean(table, edge_weights)
        return lambda rows: linear(mean(rows))

    def relu_max(self, table: Tensor) -> LazyRows:
        return self.read(self._grid.aggregate(table, None, "max"))

    def edge_exp(self, logit: Callable[[Tensor, Tensor], Tensor], of_src: Tensor, of_dst: Tensor) -> Tensor:
        values = self.scratch.zeros(len(self.adjacency.indices))
        largest = torch.full_like(of_dst, -torch.inf)
        for edges, dst, at_src in self._edges_with(of_src):
            values[edges] = logit(at_src, of_dst[dst])
            largest.scatter_reduce_(0, dst, values[edges], "amax")
        for edges, dst in self.adjacency.edge_chunks():
            values[edges].sub_(largest[dst]).exp_()
        return values

    def over_sample(
        self, function: Callable[[Tensor, Block], Tensor], table: Tensor, fanout: int, width: int
    ) -> LazyRows:
        of_src, of_dst = (hashes.to(table.device) for hashes in self.id_hashes())
        fanout = min(fanout, max(self._group.all_gather_int(self.adjacency.max_degree())) or 1)
        out = self.scratch.zeros(self.num_nodes, width)
        chunks = self.chunks(max(table.shape[1] * fanout // _SAMPLED_CHUNKS, 1))
        for rows in self._group.pad_to_longest(chunks, _NO_ROWS):
            block = stable_sample(self.adjacency, rows, self._edges_with(of_src, rows), of_dst[rows], fanout)
            mask = block.mask()
            sources, positions = block.index[mask].unique(return_inverse=True)
            block.index.masked_scatter_(mask, positions)
            out[rows] = function(self.book.fetch(table, sources).to(self.device), block.to(self.device))
        return self.read(out)

    def over_neighbours(
        self, function: Callable[[Tensor, Tensor, Adjacency], Tensor], h_src: Tensor, h_dst: Tensor, width: int
    ) -> LazyRows:
        """Sizes each chunk so that a message for each of its edges would fit in memory, but never splits a node's."""
        graph = self.adjacency
        out = self.scratch.zeros(self.num_nodes, width)
        budget = min(_MESSAGE_BYTES[self.device.type], self.scratch.memory // 2)
        messages_at_once = max(budget // (4 * max(h_src.shape[1], width)), 1)
        messages_before = graph.indptr.cpu() + torch.arange(self.num_nodes + 1)  # a node's own row counts as one
        marks = torch.arange(0, int(messages_before[-1]), messages_at_once)
        bounds = sorted({*torch.searchsorted(messages_before, marks).tolist(), self.num_nodes})
        chunks = (slice(start, stop) for start, stop in itertools.pairwise(bounds))
        for rows in self._group.pad_to_longest(chunks, _NO_ROWS):
            edges = graph.slice(range(graph.first + rows.start, graph.first + rows.stop))
            sources, positions = edges.indices.unique(return_inverse=True)
            own = self.read(h_dst)(rows)
            h = self.book.fetch(h_src, sources.long()).to(self.device)
            if self.one_type:  # as in a DGL block, the destination nodes are also the first source nodes
                h = torch.cat([own, h])
                positions = positions + edges.num_nodes
            out[rows] = function(h, own, Adjacency(0, edges.indptr, positions, edges.edata).to(self.device))
        return self.read(out)

    def _edges_with(self, of_src: Tensor, rows: slice | None = None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields what `Adjacency.edge_chunks` does, and each edge's value in a table of the sources. A collective."""
        for edges, dst in self._group.pad_to_longest(self.adjacency.edge_chunks(rows), (_NO_ROWS, self.degrees[:0])):
            yield edges, dst, self.book.fetch(of_src, self.adjacency.indices[edges])

    def _weighted_degrees(self, edge_weights: Tensor) -> Tensor:
        totals = torch.zeros(self.num_nodes, dtype=torch.float64, device=edge_weights.device)
        for edges, dst in self.adjacency.edge_chunks():
            totals.index_add_(0, dst, edge_weights[edges].double())
        return totals


def stable_sample(
    adjacency: Adjacency,
    rows: slice,
    edge_chunks: Iterable[tuple[slice, Tensor, Tensor]],
    id_hashes: Tensor,
    fanout: int,
) -> Block:
    """Samples neighbours for some `rows` by the user's ids alone: alike on any workers and parts, tomorrow as today.

    Each edge gets a hash of its two ends' id hashes, and a node takes the edges with the lowest, in that order. So a
    new edge changes a sample by at most itself. `id_hashes` are those of the rows, and `edge_chunks` has their edges,
    with each one's destination row and its source's id hash.
    """
    degrees = adjacency.indptr[rows.start : rows.stop + 1].diff()
    own = mix(id_hashes)
    # Only hashes this low are worth sorting. Fewer than `fanout` are so for less than one node in ten million.
    limits = ((fanout + 6 * fanout**0.5 + 10) / degrees.double()).clamp(max=1).mul(2**_RANK_BITS).long()
    ranks = [degrees[:0]]
    sources = [adjacency.indices[:0]]
    for edges, dst, of_src in edge_chunks:
        dst = dst - rows.start
        src = adjacency.indices[edges]
        hashes = top_bits(mix(own[dst] + of_src), _RANK_BITS)
        low = (hashes < limits[dst]).nonzero().flatten()
        ranks.append(dst[low] << _RANK_BITS | hashes[low])
        sources.append(src[low])
    ranked, order = torch.cat(ranks).sort(stable=True)
    found = torch.bincount(ranked >> _RANK_BITS, minlength=len(degrees))
    block = Block(degrees.new_zeros(len(degrees), fanout), found.clamp(max=fanout))
    positions = (found.cumsum(0) - found)[:, None] + torch.arange(fanout, device=found.device)
    mask = block.mask()
    chosen = order[positions[mask]]
    block.index.masked_scatter_(mask, torch.cat(sources)[chosen].long())
    return block
