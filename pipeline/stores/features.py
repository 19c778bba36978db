"""Tables of features, and the row cache: a copy of the most-read rows on every worker's device, as in SALIENT++."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.runtime.device import to_device
from pipeline.runtime.operand import new_operand
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.sparse import Rows, SparseRows, SparseTable
from pipeline.stores.book import PartitionBook

_MOST_READS = 1 << 16  # nodes with more count as equal
_FETCHED_VALUES = 1 << 22


class Bags(NamedTuple):
    """Weighted sums to take of a table's rows, as in `embedding_bag`. A row whose coefficient is zero is not read."""

    nodes: Tensor  # [N, K]
    coefficients: Tensor  # [N, K]

    @classmethod
    def of_one(cls, nodes: Tensor) -> "Bags":
        """Returns bags that each hold just one of `nodes`."""
        return cls(nodes[:, None], torch.ones(len(nodes), 1, device=nodes.device))


@dataclass(frozen=True)
class FeatureTable:
    """Feature rows, in host or device memory, whose reads arrive on `device` in float32."""

    rows: Tensor  # float16 or float32
    device: torch.device

    def sum(self, index: Tensor, coefficients: Tensor) -> Tensor:
        """Returns `sum(coefficients[i, j] * rows[index[i, j]] for all j)` for each i.

        The sum is taken where the rows are, so of a table in host memory only the result is copied to a GPU.
        """
        home = self.rows.device
        return to_device(kernels.on(home).sum_rows(self.rows, index.to(home), coefficients.to(home)), self.device)

    def gather(self, index: Tensor) -> Tensor:
        """Returns `rows[index]`."""
        return self.sum(*Bags.of_one(index))

    def read(self, nodes: Tensor, bags: Bags | None) -> tuple[Tensor, Tensor | None]:
        """Returns `gather(nodes)` and `sum(*bags)`. If each node has a bag, they are the two halves of one operand."""
        if not bags or len(nodes) != len(bags.nodes) or self.rows.device != self.device:
            return self.gather(nodes), self.sum(*bags) if bags else None
        own, sums = new_operand(len(nodes), [self.rows.shape[1]] * 2, self.device)
        kernels.on(self.device).sum_rows(self.rows, *Bags.of_one(nodes), own)
        kernels.on(self.device).sum_rows(self.rows, *bags, sums)
        return own, sums


@dataclass(frozen=True)
class SparseFeatureTable:
    """The same for features that are nearly all zeros. What it reads stays sparse, if the table is on `device`."""

    rows: SparseTable
    device: torch.device

    def sum(self, index: Tensor, coefficients: Tensor) -> Rows:
        home = self.rows.device
        sums = SparseRows(self.rows, index.to(home), coefficients.to(home))
        return sums if home == self.device else to_device(kernels.dense(sums), self.device)

    def read(self, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        return self.sum(*Bags.of_one(nodes)), self.sum(*bags) if bags else None


@dataclass(frozen=True)
class RowCache:
    """The rows of some sorted `nodes`, on the device."""

    nodes: Tensor
    table: FeatureTable

    @classmethod
    def fill(cls, count: int, reads: Tensor, own: FeatureTable, book: PartitionBook) -> "RowCache | None":
        """Caches the `count` most-read nodes whose rows are not on the device yet, if there are any. A collective.

        `reads` and the first rows of `own` are those of the worker's own nodes.
        """
        span, device, group = book.own_span, own.device, book.group
        chosen = _most_read(reads, min(2 * count, book.num_nodes), group)
        nodes, reads = group.all_gather(chosen + span.start), group.all_gather(reads[chosen])
        wanted = (nodes < span.start) | (nodes >= span.stop) | (own.rows.device != device)
        nodes = nodes[wanted][reads[wanted].argsort(descending=True, stable=True)[:count]].sort().values.to(device)
        rows = own.rows.new_empty(len(nodes), own.rows.shape[1], device=device)
        step = max(_FETCHED_VALUES // rows.shape[1], 1)
        for start in range(0, count, step):
            rows[start : start + step] = book.fetch(own.rows, nodes[start : start + step])
        return cls(nodes, FeatureTable(rows, device)) if len(nodes) else None

    def find(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns whether each node is cached, and its row in `table`, or any valid row if it is not."""
        rows = torch.searchsorted(self.nodes, nodes.contiguous()).clamp_(max=len(self.nodes) - 1)
        return self.nodes[rows] == nodes, rows


def _most_read(reads: Tensor, count: int, group: ProcessGroup) -> Tensor:
    """Returns this worker's rows among the `count` with the most `reads` on all workers, by way of a histogram."""
    reads = reads.clamp(max=_MOST_READS)
    at_least = group.all_reduce(reads.bincount(minlength=_MOST_READS + 2)).flip(0).cumsum(0).flip(0)
    fewest = int((at_least >= count).sum()) - 1
    chosen, tied = reads > fewest, (reads == fewest).nonzero().flatten()
    chosen[tied[: max(count - int(at_least[fewest + 1]) - group.position(len(tied))[0], 0)]] = True
    return chosen.nonzero().flatten()
