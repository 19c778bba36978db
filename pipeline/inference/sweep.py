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
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.cache import release
from pipeline.stores.owners import Owners
from pipeline.stores.scratch import Scratch

Rows = Callable[[slice], Tensor]
"""Computes some rows of a table, on the device."""

_CHUNK_VALUES = {"cpu": 1 << 21, "cuda": 1 << 26}
_BLOCK_BYTES = 1 << 30
_EDGES_PER_STRIPE = 1 << 25


class Sweep:
    def __init__(self, adjacency: Adjacency, owners: Owners, scratch: Scratch, device: torch.device) -> None:
        self.adjacency, self.owners, self.scratch, self.device = adjacency, owners, scratch, device
        self.nodes = adjacency.nodes
        self.degrees = adjacency.degrees()
        # On a CPU the nodes take turns, so that only some of their edges are in this process at once.
        turns = -(-len(adjacency.indices) // _EDGES_PER_STRIPE) if device.type == "cpu" else 1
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

    def mean(self, table: Tensor) -> Rows:
        """The mean of each node's neighbours' rows, by the edges' weights if there are any; zero if it has none."""
        weights = self.adjacency.weights
        totals = self.degrees if weights is None else self._totals(weights)
        sums, counts = self.read(self._fold(table, weights)), self.read(torch.where(totals > 0, totals, 1).float())
        return lambda rows: sums(rows) / counts(rows)[:, None]

    def projected_mean(self, linear: nn.Linear, table: Tensor) -> Rows:
        """`linear(mean(table))` for a map with no bias, in the order that sends narrower rows along the edges."""
        if linear.out_features < linear.in_features:
            return self.mean(self.map(linear, table, linear.out_features))
        mean = self.mean(table)
        return lambda rows: linear(mean(rows))

    def edges(self) -> Iterator[tuple[slice, Tensor]]:
        """The edges in pieces, each with the rows that they lead to."""
        indptr = self.adjacency.indptr
        for edges in self.chunks(4, range(len(self.adjacency.indices))):
            numbers = torch.arange(edges.start, edges.stop, device=indptr.device)
            yield edges, torch.searchsorted(indptr, numbers, right=True) - 1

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
        group, width = self.owners.group, table.shape[1]
        step = max(min(_BLOCK_BYTES, *group.sizes(self.scratch.memory // 2)) // (4 * width), 1024)
        for rank, span in enumerate(self.owners.spans):
            for start in range(0, len(span), step):
                own = rank == group.rank
                block = table[start : start + step] if own else table.new_empty(len(span[start : start + step]), width)
                yield span.start + start, group.broadcast_(block, rank)
