"""Aggregation over all edges, spread over a grid of workers so that each receives less as the grid grows.

If each worker aggregated for its own nodes alone, it would need nearly every other node's row, however many workers
there are. So the C workers of a grid row pool their edges, and each takes one Cth of the *columns* for all of that
row's nodes. It then needs only that slice of the other nodes' rows, and hands the results back to the nodes' owners.

Where few edges leave a worker, only the rows that its edges name are sent. `Workload.grid_columns` chooses C.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.graph import WEIGHT
from pipeline import kernels
from pipeline.config.sizing import Workload
from pipeline.inference.scratch import Scratch
from pipeline.kernels.plain import EdgeCursor, Reduction, advance
from pipeline.stores import Adjacency, PartitionBook, release

_PIECE_BYTES = 1 << 30
_COPIED_BYTES = 1 << 22  # at once, where the size of a piece makes no other work
_EDGES_PER_STRIPE = 1 << 25


class Grid:
    """One worker's place in the grid, with the edges of its grid row. Making one and `aggregate` are collectives."""

    def __init__(self, own: Adjacency, book: PartitionBook, scratch: Scratch, widths: list[int]) -> None:
        """`book` numbers the sources. `widths` are those of the tables that will be aggregated, to choose the shape."""
        group = book.group
        workload = _measure(own, book)
        self._book = book
        self._group = group
        self._scratch = scratch
        self.columns = workload.grid_columns(group.size, widths)
        first_rank = group.rank - group.rank % self.columns
        self._row = range(first_rank, first_rank + self.columns)
        self._dst_counts = group.all_gather_int(own.num_nodes)[self._row.start : self._row.stop]
        self._piece_bytes = min(_PIECE_BYTES, *group.all_gather_int(scratch.memory // 4))

        indptr = F.pad(self._join(own.degrees()).cumsum(0), (1, 0)) if self.columns > 1 else own.indptr
        edata = {name: self._join(values) for name, values in own.edata.items() if name == WEIGHT}
        edges = Adjacency(0, indptr, self._join(own.indices), edata)
        self._edges = edges
        self._named = None  # the sorted sources on other workers, if it is worth asking for just those
        if workload.names_few_rows(group.size, self.columns):
            self._named = torch.cat([_remote(sources, book).unique() for sources in edges.source_chunks()]).unique()

        # On a CPU the nodes are taken in stripes, so that only some of their edges are in this process at once.
        stripes = 1
        if scratch.device.type == "cpu":
            edges_per_stripe = max(_EDGES_PER_STRIPE, scratch.memory // 32)
            stripes = max(math.ceil(len(edges.indices) / edges_per_stripe), self.columns)
        self._stripes = [edges.num_nodes * stripe // stripes for stripe in range(stripes + 1)]

    def aggregate(self, table: Tensor, edge_weights: Tensor | None, reduction: Reduction) -> Tensor:
        """Returns each own node's sum over its neighbours' rows, or their maximum, as [destinations, width].

        Args:
            table: [sources, width], of the worker's own sources.
            edge_weights: [edges], of the worker's own edges. Without them, a sum is weighted by any of the graph's.
            reduction: Which of those is taken.
        """
        indptr = self._edges.indptr
        indices = self._edges.indices
        width = table.shape[1]
        weights = self._edges.edata.get(WEIGHT) if edge_weights is None else self._join(edge_weights)
        out = self._scratch.zeros(self._edges.num_nodes, self._own_width(width))
        accumulate = kernels.on(out.device).accumulate
        cursor = indptr[:-1].clone()
        reached = 0
        for first, piece in self._pieces(table):
            for start, stop in itertools.pairwise(self._stripes) if piece.shape[1] else ():
                edges = EdgeCursor(cursor[start:stop], indptr[start : stop + 1], indices, weights)
                if first != reached:  # the pieces start at this worker's own nodes, and wrap around
                    advance(edges.cursor.copy_(edges.indptr[:-1]), edges.indptr, indices, first)
                accumulate(out[start:stop], piece, first, edges, reduction)
                release(indices[int(indptr[start]) : int(indptr[stop])])
            reached = first + len(piece)
            del piece  # before the next one arrives
        return self._return_to_owners(out, width)

    def _own_width(self, width: int) -> int:
        """Returns how many of a table's columns this worker aggregates."""
        columns = self._slice(self._group.rank, width)
        return int(columns.stop - columns.start)

    def _slice(self, rank: int, width: int) -> slice:
        """Returns the columns that a worker aggregates."""
        column = rank % self.columns
        return slice(width * column // self.columns, width * (column + 1) // self.columns)

    def _pieces(self, table: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yields this worker's columns of every worker's table, in pieces that fit in memory, with their first nodes.

        In each turn every worker sends to one other and receives from one, so all links are busy at once.
        """
        group = self._group
        spans = self._book.spans
        width = table.shape[1]
        step = max(self._piece_bytes * self.columns // (4 * width), 1024)
        for turn, start in itertools.product(range(group.size), range(0, max(map(len, spans)), step)):
            owner = (group.rank + turn) % group.size
            asker = (group.rank - turn) % group.size
            nodes = spans[owner][start : start + step]
            rows = table[start : start + step]
            piece = rows[:, self._slice(asker, width)]
            piece = self._swap_piece(piece, asker, owner, nodes, width) if turn else piece.contiguous()
            if nodes:
                yield nodes.start, piece
            del piece
            release(rows)

    def _swap_piece(self, rows: Tensor, asker: int, owner: int, nodes: range, width: int) -> Tensor:
        """Sends `rows` to the asker, and returns the owner's rows for `nodes`. Rows that no edge names may be zero."""
        group = self._group
        columns = self._own_width(width)
        if self._named is None:
            return group.swap(rows, asker, owner, (len(nodes), columns))
        low, high = torch.searchsorted(self._named, self._named.new_tensor([nodes.start, nodes.stop])).tolist()
        wanted = self._named[low:high].long() - nodes.start
        flags = rows.new_zeros(len(nodes), dtype=torch.uint8).index_fill_(0, wanted, 1)
        asked = group.swap(flags, owner, asker, (len(rows),)).nonzero().flatten()
        received = group.swap(rows[asked], asker, owner, (len(wanted), columns))
        return rows.new_zeros(len(nodes), columns).index_copy_(0, wanted, received)

    def _join(self, values: Tensor) -> Tensor:
        """Returns the vectors of this grid row's workers, one after another, mapped from a file."""
        if self.columns == 1:
            return values
        counts = self._group.all_gather_int(len(values))[self._row.start : self._row.stop]
        joined = self._scratch.mapped_zeros(sum(counts), dtype=values.dtype)
        self._all_to_all([values] * self.columns, joined.split(counts), values.element_size())
        return joined

    def _return_to_owners(self, out: Tensor, width: int) -> Tensor:
        """Turns a slice of the columns for the grid row's nodes into all columns for this worker's own."""
        if self.columns == 1:
            return out
        own = self._scratch.zeros(self._dst_counts[self._group.rank % self.columns], width)
        self._all_to_all(out.split(self._dst_counts), [own[:, self._slice(r, width)] for r in self._row], 4 * width)
        return own

    def _all_to_all(self, outgoing: Sequence[Tensor], places: Sequence[Tensor], row_bytes: int) -> None:
        """Sends each worker of the grid row its tensor of `outgoing`, and fills `places` with theirs, in pieces."""
        group = self._group
        step = max(_COPIED_BYTES // row_bytes, 1)
        longest = max(group.all_gather_int(max(map(len, outgoing))))
        for turn, start in itertools.product(range(self.columns), range(0, longest, step)):
            to = (group.rank + turn) % self.columns
            source = (group.rank - turn) % self.columns
            rows = outgoing[to][start : start + step]
            place = places[source][start : start + step]
            place.copy_(group.swap(rows, self._row[to], self._row[source], place.shape) if turn else rows)
            for done in filter(Tensor.is_contiguous, (rows, place)):
                release(done)


def _remote(sources: Tensor, book: PartitionBook) -> Tensor:
    return sources[(sources < book.own_span.start) | (sources >= book.own_span.stop)]


def _measure(own: Adjacency, book: PartitionBook) -> Workload:
    """Counts the edges of all workers, and how many of them lead from one worker to another."""
    group = book.group
    edges = group.total(len(own.indices))
    cut = group.total(sum(len(_remote(sources, book)) for sources in own.source_chunks())) if group.size > 1 else 0
    relative_cut = Workload.relative_cut_of(cut / max(edges, 1), group.size)
    return Workload(max(book.num_nodes, 1), edges, 0, 4 + 4 * (WEIGHT in own.edata), relative_cut)
