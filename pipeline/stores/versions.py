"""Finds, for nodes at their own times, which of their versions counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.times import visible_before
from partitioning.formats.versions import Versions
from pipeline import kernels
from pipeline.stores.book import PartitionBook
from pipeline.stores.worker import Worker


@dataclass(frozen=True)
class VersionIndex:
    """Node `first_node + i` has the versions `indptr[i]` up to `indptr[i + 1]`, counted from `first_row`."""

    first_node: int
    first_row: int
    indptr: Tensor
    times: Tensor
    delay: float
    book: PartitionBook  # of the versions' rows

    @classmethod
    def load(cls, worker: Worker, versions: Versions, home: torch.device) -> Self:
        """Returns the index of the nodes that a worker holds."""
        shards = worker.held_shards(versions)
        rows = versions.span(shards)

        def build() -> Iterator[dict[str, np.ndarray]]:
            for shard in shards:
                first_rows = versions.first_rows(shard) + versions.span(shard).start - rows.start
                yield {"indptr": first_rows, "times": versions.times(shard)}
            yield {"indptr": np.array([len(rows)]), "times": np.array([np.inf])}

        key = ["version index", versions.type, versions.fingerprint, rows.start, rows.stop]
        arrays = worker.cache.get(key, 16 * len(rows), build)
        spans = [versions.span(worker.own_shards(versions, rank)) for rank in range(worker.group.size)]
        book = PartitionBook(spans, worker.books[versions.type].group)
        first_node = versions.nodes.span(shards).start
        return cls(first_node, rows.start, arrays["indptr"].to(home), arrays["times"].to(home), versions.delay, book)

    def find(self, nodes: Tensor, times: Tensor) -> Tensor:
        """Returns the row of each node's last version before its time. It must hold the nodes."""
        home = self.indptr.device
        places = nodes.to(home).long() - self.first_node
        starts = self.indptr[places]
        counts = self.indptr[places + 1] - starts
        before = visible_before(times.to(home), self.delay)
        visible: Tensor = kernels.on(home).count_before(starts, counts, self.times, before)
        return (self.first_row + starts + visible - 1).to(nodes.device)
