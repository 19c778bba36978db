"""Operations over all edges, of which the layers make their whole-graph form.

A *table* has one row for each node that this worker owns. To aggregate, every worker's table passes by in turn, and
each node folds in the rows that it has edges from. No worker holds more than its own tables and one block of
another's, and nothing is in proportion to a node's degree.
"""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from pipeline import kernels
from pipeline.sampling.block import Block
from pipeline.sampling.lasting import lasting_sample
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.cache import release
from pipeline.stores.owners import Owners
from pipeline.stores.scratch import Scratch

Rows = Callable[[slice], Tensor]
"""Computes some rows of a table, on the device."""

_CHUNK_VALUES = {"cpu": 1 << 21, "cuda": 1 << 26}
_SAMPLED_CHUNKS = 16  # the rows of a sample come this many chunks at a time
_MESSAGE_BYTES = {"cpu": 1 << 32, "cuda": 1 << 30}  # large, since the fewer chunks, the less often a row is fetched
_BLOCK_BYTES = 1 << 30
_EDGES_PER_STRIPE = 1 << 25


class Sweep:
    def __init__(
        self, adjacency: Adjacency, owners: Owners, keys: Callable[[], Tensor], scratch: Scratch, device: torch.device
    ) -> None:
        """Edges and tables are where `scratch` is, and layers compute on `device`. `keys` reads all nodes' keys."""
        self._keys = keys
        self.adjacency, self.owners, self.scratch, self.device = adjacency, owners, scratch, device
        self.group, self.nodes = owners.group, adjacency.nodes
        self.degrees = adjacency.degrees()
        # On a CPU the nodes take turns, so that only some of their edges are in this process at once.
        turns = -(-len(adjacency.indices) // _EDGES_PER_STRIPE) if scratch.device.type == "cpu" else 1
        self._stripes = [self.nodes * turn // max(turns, 1) for turn in range(turns + 1)]

    def chunks(self, width: int, rows: range | None = None) -> Iterator[slice]:
        """The rows of a table in pieces that are small enough to work on at `width` values a row."""
        rows = range(self.nodes) if rows is None else rows
        step = 1 << max((_CHUNK_VALUES[self.device.type] // width).bit_length() - 1, 0)
        return (slice(start, min(start + step, rows.stop)) for start in rows[::step])

    def read(self, table: Tensor) -> Rows:
        def read(rows: slice) -> Tensor:
            release(table[max(2 * rows.start - rows.stop, 0) : rows.start])  # reading goes from the top down
            return table[rows].to(self.device)

        return read

    def table(self, rows: Rows, width: int, input_width: int) -> Tensor:
        table = self.scratch.zeros(self.nodes, width)
        for chunk in self.chunks(max(width, input_width)):
            table[chunk] = rows(chunk)
        return table

    def map(self, function: Callable[[Tensor], Tensor], table: Tensor, width: int) -> Tensor:
        return self.table(lambda rows: function(self.read(table)(rows)), width, table.shape[1])

    def mean(self, table: Tensor, weights: Tensor | None = None) -> Rows:
        """The mean of each node's neighbours' rows, by `weights` or else the edges' own; zero if it has none."""
        weights = self.adjacency.weights if weights is None else weights
        totals = self.degrees if weights is None else self._totals(weights)
        sums, counts = self.read(self._fold(table, weights)), self.read(torch.where(totals > 0, totals, 1).float())
        return lambda rows: sums(rows) / counts(rows)[:, None]

    def projected_mean(self, linear: nn.Linear, table: Tensor, weights: Tensor | None = None) -> Rows:
        """`linear(mean(table))` for a map with no bias, in the order that sends narrower rows along the edges."""
        if linear.out_features < linear.in_features:
            return self.mean(self.map(linear, table, linear.out_features), weights)
        mean = self.mean(table, weights)
        return lambda rows: linear(mean(rows))

    def relu_max(self, table: Tensor) -> Rows:
        """The largest of each node's neighbours' rows, and of zero, in each column."""
        return self.read(self._fold(table, None, largest=True))

    def over_sample(self, function: Callable[[Tensor, Block], Tensor], table: Tensor, fanout: int, width: int) -> Rows:
        """`function(rows, block)` for each node's lasting sample, whose rows are fetched from their owners."""
        keys = self._keys().to(table.device)
        fanout = min(fanout, max(self.group.sizes(self.adjacency.max_degree())) or 1)
        out = self.scratch.zeros(self.nodes, width)
        chunks = list(self.chunks(max(table.shape[1] * fanout // _SAMPLED_CHUNKS, 1)))
        for rows in self._in_step(chunks):
            block = lasting_sample(self.adjacency, rows, self.edges(rows), keys, fanout)
            mask = block.mask()
            wanted, places = block.index[mask].unique(return_inverse=True)
            block.index.masked_scatter_(mask, places)
            out[rows] = function(self.owners.fetch(table, wanted).to(self.device), block.to(self.device))
        return self.read(out)

    def over_neighbours(self, function: Callable[[Tensor, Adjacency], Tensor], table: Tensor, width: int) -> Rows:
        """`function(rows, lists)` for a few nodes at a time, with all their neighbours.

        `rows` are those nodes' own, and then their neighbours', fetched from their owners. `lists` index them. A chunk
        is sized so that a message for each of its edges would fit in memory, but it never splits one node's edges.
        """
        graph, out = self.adjacency, self.scratch.zeros(self.nodes, width)
        budget = min(_MESSAGE_BYTES[self.device.type], self.scratch.memory // 2)
        costs = graph.indptr.cpu() + torch.arange(self.nodes + 1)
        marks = torch.arange(0, int(costs[-1]), max(budget // (4 * max(table.shape[1], width)), 1))
        bounds = sorted({*torch.searchsorted(costs, marks).tolist(), self.nodes})
        for rows in self._in_step([slice(*pair) for pair in itertools.pairwise(bounds)]):
            lists = graph.of(range(graph.first + rows.start, graph.first + rows.stop))
            wanted, places = lists.indices.unique(return_inverse=True)
            h = torch.cat([self.read(table)(rows), self.owners.fetch(table, wanted.long()).to(self.device)])
            out[rows] = function(h, Adjacency(0, lists.indptr, places + lists.nodes, lists.weights).to(self.device))
        return self.read(out)

    def _in_step(self, chunks: list[slice]) -> list[slice]:
        """`chunks`, and then empty ones, so that all workers fetch equally often."""
        return chunks + [slice(0, 0)] * (max(self.group.sizes(len(chunks))) - len(chunks))

    def edges(self, rows: slice | None = None) -> Iterator[tuple[slice, Tensor]]:
        """The edges that lead to `rows`, or all, in pieces, each with the row that each edge leads to."""
        indptr, rows = self.adjacency.indptr, rows or slice(0, self.nodes)
        for edges in self.chunks(4, range(int(indptr[rows.start]), int(indptr[rows.stop]))):
            ends = indptr.new_tensor([edges.start, edges.stop - 1])
            low, high = torch.searchsorted(indptr, ends, right=True).tolist()
            counts = indptr[low - 1 : high + 1].clamp(edges.start, edges.stop).diff()
            yield edges, torch.repeat_interleave(counts) + (low - 1)

    def _totals(self, weights: Tensor) -> Tensor:
        totals = torch.zeros(self.nodes, dtype=torch.float64, device=weights.device)
        for edges, rows in self.edges():
            totals.index_add_(0, rows, weights[edges].double())
        return totals

    def _fold(self, table: Tensor, weights: Tensor | None, largest: bool = False) -> Tensor:
        graph = self.adjacency
        out, cursor = self.scratch.zeros(self.nodes, table.shape[1]), graph.indptr[:-1].clone()
        accumulate = kernels.on(out.device).accumulate
        for first, block in self._blocks(table):
            for start, stop in itertools.pairwise(self._stripes):
                indptr = graph.indptr[start : stop + 1]
                accumulate(out[start:stop], block, first, cursor[start:stop], indptr, graph.indices, weights, largest)
                release(graph.indices[int(indptr[0]) : int(indptr[-1])])
            release(block)
        return out

    def _blocks(self, table: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Every worker's rows in order, each block with its first node. Blocks fit in memory, where tables may not."""
        group, width = self.group, table.shape[1]
        step = max(min(_BLOCK_BYTES, *group.sizes(self.scratch.memory // 2)) // (4 * width), 1024)
        for rank, span in enumerate(self.owners.spans):
            for start in range(0, len(span), step):
                own = rank == group.rank
                block = table[start : start + step] if own else table.new_empty(len(span[start : start + step]), width)
                yield span.start + start, group.broadcast_(block, rank)
