"""Tables of features, and the row cache: a copy of the most-read rows on every worker's device, as in SALIENT++."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.runtime.device import to_device
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.book import PartitionBook

_MOST_READS = 1 << 16  # nodes with more count as equal


class Bags(NamedTuple):
    """Weighted sums to take of a table's rows, as in `embedding_bag`. A row whose coefficient is zero is not read."""

    nodes: Tensor  # [N, K]
    coefficients: Tensor  # [N, K]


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
        return self.sum(index[:, None], torch.ones(len(index), 1, device=self.rows.device))


@dataclass(frozen=True)
class RowCache:
    """The rows of some sorted `nodes`, on the device."""

    nodes: Tensor
    table: FeatureTable

    @classmethod
    def fill(cls, count: int, reads: Tensor, rows: Tensor, book: PartitionBook, device: torch.device) -> "RowCache":
        """Caches the `count` nodes with the most `reads`. A collective; `reads` and `rows` are the worker's own."""
        group, reads = book.group, reads.clamp(max=_MOST_READS)
        at_least = group.all_reduce(reads.bincount(minlength=_MOST_READS + 2)).flip(0).cumsum(0).flip(0)
        fewest = int((at_least >= count).sum()) - 1
        chosen, tied = reads > fewest, (reads == fewest).nonzero().flatten()
        chosen[tied[: max(count - int(at_least[fewest + 1]) - group.position(len(tied))[0], 0)]] = True
        own = chosen.nonzero().flatten()
        nodes, copies = group.all_gather(own + book.own_span.start), group.all_gather(rows[own.to(rows.device)])
        return cls(nodes.to(device), FeatureTable(copies.to(device), device))

    def find(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns whether each node is cached, and its row in `table`, or any valid row if it is not."""
        rows = torch.searchsorted(self.nodes, nodes.contiguous()).clamp_(max=len(self.nodes) - 1)
        return self.nodes[rows] == nodes, rows


def out_degrees(own: Adjacency, book: PartitionBook, directed: bool) -> Tensor:
    """Returns, for each of a worker's nodes, how many nodes aggregate from it. A collective."""
    if not directed:
        return own.degrees()
    counts = torch.zeros(own.num_nodes, dtype=torch.int64)
    for sources in book.group.in_step(own.source_chunks(), own.indices[:0]):
        rows = book.send(sources)
        counts.index_add_(0, rows, counts.new_ones(len(rows)))
    return counts
