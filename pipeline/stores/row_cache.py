"""The row cache: a copy of the most-read feature rows on every worker's device, as in SALIENT++.

It saves fetching those rows from another worker, or from host memory.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import FeatureTable

_MAX_READ_COUNT = 1 << 16  # nodes that are read more often count as equal
_VALUES_PER_FETCH = 1 << 22


@dataclass(frozen=True)
class RowCache:
    """Row i of `table` has the features of `nodes[i]`. The nodes are sorted, and both are on the device."""

    nodes: Tensor
    table: FeatureTable

    @classmethod
    def fill(cls, capacity: int, read_counts: Tensor, own: FeatureTable, book: PartitionBook) -> "RowCache | None":
        """Caches the most-read nodes whose rows are not yet on the device, or returns None if all are. A collective.

        Args:
            capacity: The most rows to cache. It must be the same on all workers.
            read_counts: For each node that this worker owns, a measure of how often it is read.
            own: A table whose first rows are those of the same nodes.
            book: Says who owns the other nodes.
        """
        span = book.own_span
        # Twice as many as fit, because each worker then drops those that it has on its device already.
        own_candidates = _most_read_rows(read_counts, min(2 * capacity, book.num_nodes), book.group)
        candidates = book.group.all_gather(own_candidates + span.start)
        candidate_counts = book.group.all_gather(read_counts[own_candidates])
        if own.rows.device == own.device:
            is_remote = (candidates < span.start) | (candidates >= span.stop)
            candidates = candidates[is_remote]
            candidate_counts = candidate_counts[is_remote]
        most_read = candidate_counts.argsort(descending=True, stable=True)[:capacity]
        nodes = candidates[most_read].sort().values.to(own.device)

        width = own.rows.shape[1]
        rows = own.rows.new_empty(len(nodes), width, device=own.device)
        rows_per_fetch = max(_VALUES_PER_FETCH // width, 1)
        for start in range(0, capacity, rows_per_fetch):  # to `capacity`, so that all workers make as many calls
            chunk = slice(start, start + rows_per_fetch)
            rows[chunk] = book.fetch(own.rows, nodes[chunk])
        if not len(nodes):
            return None
        return cls(nodes, FeatureTable(rows, own.device))

    def find(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns whether each node is cached, and its row in `table`, or any valid row if it is not."""
        rows = torch.searchsorted(self.nodes, nodes.contiguous()).clamp_(max=len(self.nodes) - 1)
        return self.nodes[rows] == nodes, rows


def _most_read_rows(read_counts: Tensor, how_many: int, group: ProcessGroup) -> Tensor:
    """Returns this worker's rows among the `how_many` that are read most on all workers. A collective.

    The workers share only a histogram of their counts, from which each finds the same threshold.
    """
    read_counts = read_counts.clamp(max=_MAX_READ_COUNT)
    histogram = group.all_reduce(read_counts.bincount(minlength=_MAX_READ_COUNT + 2))
    rows_with_at_least = histogram.flip(0).cumsum(0).flip(0)
    threshold = int((rows_with_at_least >= how_many).sum()) - 1
    is_chosen = read_counts > threshold

    # The rows at the threshold fill the remaining room, in the order of their workers' ranks.
    tied_rows = (read_counts == threshold).nonzero().flatten()
    tied_on_earlier_workers, _ = group.position(len(tied_rows))
    room = how_many - int(rows_with_at_least[threshold + 1]) - tied_on_earlier_workers
    is_chosen[tied_rows[: max(room, 0)]] = True
    return is_chosen.nonzero().flatten()
