"""Layer-wise inference: each layer is computed for all nodes, over all their neighbours, before the next one starts.

A *table* has one row for each node that this worker owns. To aggregate, every worker's table is broadcast in turn, a
piece at a time, and each node adds in the rows that it has edges from. So a worker never holds more than its own tables
and one piece of another's, and no allocation grows with a node's degree.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from partitioning.formats.graph import ID_HASH, WEIGHT
from partitioning.io import track
from pipeline import kernels
from pipeline.inference.scratch import Scratch
from pipeline.kernels.plain import EdgeCursor, Reduction
from pipeline.nn.layer import LazyRows
from pipeline.nn.model import GraphSAGE, Model
from pipeline.runtime.block import Block
from pipeline.runtime.hashing import mix, top_bits
from pipeline.stores import Adjacency, PartitionBook, View, Worker, release

_CHUNK_VALUES = {"cpu": 1 << 21, "cuda": 1 << 26}
_SAMPLED_CHUNKS = 16  # the rows of a sample come this many chunks at a time
_MESSAGE_BYTES = {"cpu": 1 << 32, "cuda": 1 << 30}  # large, since the fewer chunks, the less often a row is fetched
_BROADCAST_BYTES = 1 << 30
_EDGES_PER_STRIPE = 1 << 25
_ROUNDED_EDGES, _ROUNDED_DEGREE = 1 << 22, 16  # on a smaller or sparser graph, 16-bit rows would save little
_RANK_BITS = 38  # of an edge's hash in `stable_sample`, which leaves 25 for the row


def infer_all(worker: Worker, model: Model, view: View, precision: str) -> tuple["LayerwiseInference", LazyRows]:
    """Returns the embeddings of this worker's nodes in `view`, to be read in the inference's `chunks`. A collective."""
    nodes, layers = worker.graph.nodes, model.to(worker.device).layers
    book, held = worker.books[nodes.type], worker.load_adjacency(worker.graph.edges, view)
    span, own = book.own_span, held.slice(book.own_span)
    widest = max(layer.in_feats + layer.scratch_width + layer.out_feats for layer in layers.stack)
    home = worker.place("edges and layers", 2 * own.nbytes + 4 * len(span) * widest)
    id_hashes = functools.partial(worker.all_gather_column, nodes, ID_HASH)
    inference = LayerwiseInference(own.to(home), book, id_hashes, Scratch.of(worker, home), worker.device)
    edges = worker.graph.edges.num_edges
    inference.rounds_rows = precision == "auto" and edges >= max(_ROUNDED_EDGES, _ROUNDED_DEGREE * nodes.num_nodes)

    def features() -> Tensor:  # no variable here holds the table, so that it is unmapped after the first layer
        table = worker.load_features(nodes, model.encoder, view, held, torch.float32)
        return table[span.start - held.first : span.stop - held.first].to(home)

    return inference, inference.run(layers, features())


class LayerwiseInference:
    """Runs layers over the full graph. It implements `pipeline.nn.layer.FullGraph`, which documents its operations."""

    rounds_rows = False  # to 16 bits, as sums move them along the edges

    def __init__(
        self,
        adjacency: Adjacency,
        book: PartitionBook,
        id_hashes: Callable[[], Tensor],
        scratch: Scratch,
        device: torch.device,
    ) -> None:
        """Edges and tables live where `scratch` does, and layers compute on `device`. `id_hashes` reads all nodes'."""
        self._adjacency, self._book, self._id_hashes = adjacency, book, id_hashes
        self._scratch, self._device, self._group = scratch, device, book.group
        self.num_nodes, self.degrees = adjacency.num_nodes, adjacency.degrees()
        # On a CPU the nodes are taken in stripes, so that only some of their edges are in this process at once.
        per_stripe = max(_EDGES_PER_STRIPE, scratch.memory // 32)
        stripes = -(-len(adjacency.indices) // per_stripe) if scratch.device.type == "cpu" else 1
        self._stripes = [self.num_nodes * stripe // max(stripes, 1) for stripe in range(stripes + 1)]

    @torch.no_grad()
    def run(self, layers: GraphSAGE, h: Tensor) -> LazyRows:
        """Returns the embeddings, from the table of features `h`. A collective. Read the result with gradients off."""
        layers.eval()
        for depth in track(range(len(layers)), "infer layers", len(layers)):
            rows = self._run_layer(layers, depth, h)
            if depth < len(layers) - 1:
                h = self._materialize(rows, layers.dim, h.shape[1])
                del rows  # and with it the tables that the layer worked in
        return rows

    def _run_layer(self, layers: GraphSAGE, depth: int, h: Tensor) -> LazyRows:
        outputs = layers.stack[depth].infer(h, h, self, layers.fanouts[depth])
        return lambda rows: layers.activate(outputs(rows), depth)

    def chunks(self, width: int, rows: range | None = None) -> Iterator[slice]:
        """Cuts some rows of a table, or all, into slices that are small enough to work on at `width` values a row."""
        rows = range(self.num_nodes) if rows is None else rows
        step = 1 << max((_CHUNK_VALUES[self._device.type] // width).bit_length() - 1, 0)
        return (slice(start, min(start + step, rows.stop)) for start in rows[::step])

    def read(self, table: Tensor) -> LazyRows:
        def read(rows: slice) -> Tensor:
            release(table[max(2 * rows.start - rows.stop, 0) : rows.start])  # the chunk before is done with
            return table[rows].to(self._device)

        return read

    def map(self, function: Callable[[Tensor], Tensor], table: Tensor, width: int) -> Tensor:
        return self._materialize(lambda rows: function(self.read(table)(rows)), width, table.shape[1])

    def mean(self, table: Tensor, edge_weights: Tensor | None = None) -> LazyRows:
        edge_weights = self._adjacency.edata.get(WEIGHT) if edge_weights is None else edge_weights
        totals = self.degrees if edge_weights is None else self._weighted_degrees(edge_weights)
        sums = self.read(self._aggregate(table, edge_weights, "rounded sum" if self.rounds_rows else "sum"))
        divisors = self.read(torch.where(totals > 0, totals, 1).float())
        return lambda rows: sums(rows) / divisors(rows)[:, None]

    def linear_of_mean(self, linear: nn.Linear, table: Tensor, edge_weights: Tensor | None = None) -> LazyRows:
        if linear.out_features < linear.in_features:
            return self.mean(self.map(linear, table, linear.out_features), edge_weights)
        mean = self.mean(table, edge_weights)
        return lambda rows: linear(mean(rows))

    def relu_max(self, table: Tensor) -> LazyRows:
        return self.read(self._aggregate(table, None, "max"))

    def edge_exp(self, logit: Callable[[Tensor, Tensor], Tensor], of_src: Tensor, of_dst: Tensor) -> Tensor:
        of_src, sources = self._group.all_gather(of_src), self._adjacency.indices
        values, largest = self._scratch.zeros(len(sources)), torch.full_like(of_dst, -torch.inf)
        for edges, dst in self._edge_chunks():
            values[edges] = logit(of_src.index_select(0, sources[edges]), of_dst[dst])
            largest.scatter_reduce_(0, dst, values[edges], "amax")
        for edges, dst in self._edge_chunks():
            values[edges].sub_(largest[dst]).exp_()
        return values

    def over_sample(
        self, function: Callable[[Tensor, Block], Tensor], table: Tensor, fanout: int, width: int
    ) -> LazyRows:
        id_hashes = self._id_hashes().to(table.device)
        fanout = min(fanout, max(self._group.all_gather_int(self._adjacency.max_degree())) or 1)
        out = self._scratch.zeros(self.num_nodes, width)
        for rows in self._padded(list(self.chunks(max(table.shape[1] * fanout // _SAMPLED_CHUNKS, 1)))):
            block = stable_sample(self._adjacency, rows, self._edge_chunks(rows), id_hashes, fanout)
            sources, positions = block.index[mask := block.mask()].unique(return_inverse=True)
            block.index.masked_scatter_(mask, positions)
            out[rows] = function(self._book.fetch(table, sources).to(self._device), block.to(self._device))
        return self.read(out)

    def over_neighbours(
        self, function: Callable[[Tensor, Tensor, Adjacency], Tensor], h_src: Tensor, h_dst: Tensor, width: int
    ) -> LazyRows:
        """Sizes each chunk so that a message for each of its edges would fit in memory, but never splits a node's."""
        graph, out = self._adjacency, self._scratch.zeros(self.num_nodes, width)
        budget = min(_MESSAGE_BYTES[self._device.type], self._scratch.memory // 2)
        costs = graph.indptr.cpu() + torch.arange(self.num_nodes + 1)
        marks = torch.arange(0, int(costs[-1]), max(budget // (4 * max(h_src.shape[1], width)), 1))
        bounds = sorted({*torch.searchsorted(costs, marks).tolist(), self.num_nodes})
        for rows in self._padded([slice(*pair) for pair in itertools.pairwise(bounds)]):
            edges = graph.slice(range(graph.first + rows.start, graph.first + rows.stop))
            sources, positions = edges.indices.unique(return_inverse=True)
            # As in a DGL block, the destination nodes are also the first source nodes.
            h = torch.cat([self.read(h_dst)(rows), self._book.fetch(h_src, sources.long()).to(self._device)])
            relabelled = Adjacency(0, edges.indptr, positions + edges.num_nodes, edges.edata)
            out[rows] = function(h, h[: edges.num_nodes], relabelled.to(self._device))
        return self.read(out)

    def _materialize(self, rows: LazyRows, width: int, input_width: int) -> Tensor:
        """Computes all of `rows` into a new table."""
        table = self._scratch.zeros(self.num_nodes, width)
        for chunk in self.chunks(max(width, input_width)):
            table[chunk] = rows(chunk)
        return table

    def _padded(self, chunks: list[slice]) -> list[slice]:
        """Adds empty chunks until every worker has equally many, since each chunk takes part in a collective."""
        return chunks + [slice(0, 0)] * (max(self._group.all_gather_int(len(chunks))) - len(chunks))

    def _edge_chunks(self, rows: slice | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yields the in-edges of `rows`, or of all, as slices of the adjacency with their destination rows."""
        indptr, rows = self._adjacency.indptr, rows or slice(0, self.num_nodes)
        for edges in self.chunks(4, range(int(indptr[rows.start]), int(indptr[rows.stop]))):
            ends = indptr.new_tensor([edges.start, edges.stop - 1])
            low, high = torch.searchsorted(indptr, ends, right=True).tolist()
            counts = indptr[low - 1 : high + 1].clamp(edges.start, edges.stop).diff()
            yield edges, torch.repeat_interleave(counts) + (low - 1)

    def _weighted_degrees(self, edge_weights: Tensor) -> Tensor:
        totals = torch.zeros(self.num_nodes, dtype=torch.float64, device=edge_weights.device)
        for edges, dst in self._edge_chunks():
            totals.index_add_(0, dst, edge_weights[edges].double())
        return totals

    def _aggregate(self, table: Tensor, edge_weights: Tensor | None, reduction: Reduction) -> Tensor:
        """Returns a table of each node's weighted sum over its neighbours' rows, or their maximum."""
        indptr, indices = self._adjacency.indptr, self._adjacency.indices
        out, cursor = self._scratch.zeros(self.num_nodes, table.shape[1]), indptr[:-1].clone()
        accumulate = kernels.on(out.device).accumulate
        for first, piece in self._broadcast_pieces(table):
            for start, stop in itertools.pairwise(self._stripes):
                edges = EdgeCursor(cursor[start:stop], indptr[start : stop + 1], indices, edge_weights)
                accumulate(out[start:stop], piece, first, edges, reduction)
                release(indices[int(indptr[start]) : int(indptr[stop])])
            release(piece)
        return out

    def _broadcast_pieces(self, table: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yields every worker's table in node order, in pieces that fit in memory, each with its first node."""
        group, width = self._group, table.shape[1]
        step = max(min(_BROADCAST_BYTES, *group.all_gather_int(self._scratch.memory // 2)) // (4 * width), 1024)
        for rank, span in enumerate(self._book.spans):
            for start in range(0, len(span), step):
                own = rank == group.rank
                piece = table[start : start + step] if own else table.new_empty(len(span[start : start + step]), width)
                yield span.start + start, group.broadcast(piece, rank)


def stable_sample(
    adjacency: Adjacency, rows: slice, edge_chunks: Iterable[tuple[slice, Tensor]], id_hashes: Tensor, fanout: int
) -> Block:
    """Samples neighbours for some `rows` by the user's ids alone: alike on any workers and parts, tomorrow as today.

    Each edge gets a hash of its two ends' `id_hashes`, and a node takes the edges with the lowest, in that order. So a
    new edge changes a sample by at most itself. `edge_chunks` has the rows' edges with their destination rows.
    """
    degrees = adjacency.indptr[rows.start : rows.stop + 1].diff()
    own = mix(id_hashes[adjacency.first + rows.start : adjacency.first + rows.stop])
    # Only hashes this low are worth sorting. Fewer than `fanout` are so for less than one node in ten million.
    limits = ((fanout + 6 * fanout**0.5 + 10) / degrees.double()).clamp(max=1).mul(2**_RANK_BITS).long()
    ranks, sources = [degrees[:0]], [adjacency.indices[:0]]
    for edges, dst in edge_chunks:
        dst, src = dst - rows.start, adjacency.indices[edges]
        hashes = top_bits(mix(own[dst] + id_hashes.index_select(0, src)), _RANK_BITS)
        low = (hashes < limits[dst]).nonzero().flatten()
        ranks.append(dst[low] << _RANK_BITS | hashes[low])
        sources.append(src[low])
    ranked, order = torch.cat(ranks).sort(stable=True)
    found = torch.bincount(ranked >> _RANK_BITS, minlength=len(degrees))
    block = Block(degrees.new_zeros(len(degrees), fanout), found.clamp(max=fanout))
    positions = (found.cumsum(0) - found)[:, None] + torch.arange(fanout, device=found.device)
    block.index.masked_scatter_(block.mask(), torch.cat(sources)[order[positions[block.mask()]]].long())
    return block
