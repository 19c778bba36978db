"""For nodes whose features change over time: finds the version of each that was current at a given time."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.times import visible_before
from partitioning.formats.versions import Versions
from pipeline import kernels
from pipeline.stores.book import PartitionBook
from pipeline.stores.cache import Chunks
from pipeline.stores.worker import Worker


@dataclass(frozen=True)
class VersionIndex:
    """The versions of the nodes that a worker holds, in CSR form and in order of time.

    Attributes:
        first_node: The first node that the worker holds.
        first_row: The graph-wide row of that node's first version.
        indptr: Node `first_node + i` has the versions from `indptr[i]` up to `indptr[i + 1]`, counted from `first_row`.
        times: When each version begins.
        delay: How long after its time a version becomes visible.
        book: Which worker owns which rows of the versions.
    """

    first_node: int
    first_row: int
    indptr: Tensor
    times: Tensor
    delay: float
    book: PartitionBook

    @classmethod
    def load(cls, worker: Worker, versions: Versions, device: torch.device) -> Self:
        shards = worker.held_shards(versions)
        rows = versions.span(shards)

        def build() -> Chunks:
            for shard in shards:
                first_rows = versions.first_rows(shard) + versions.span(shard).start - rows.start
                yield {"indptr": first_rows, "times": versions.times(shard)}
            yield {"indptr": np.array([len(rows)]), "times": np.array([np.inf])}

        cache_key = ["version index", versions.type, versions.fingerprint, rows.start, rows.stop]
        arrays = worker.cache.get(cache_key, 16 * len(rows), build)
        rows_by_rank = [versions.span(worker.own_shards(versions, rank)) for rank in range(worker.group.size)]
        return cls(
            first_node=versions.nodes.span(shards).start,
            first_row=rows.start,
            indptr=arrays["indptr"].to(device),
            times=arrays["times"].to(device),
            delay=versions.delay,
            book=PartitionBook(rows_by_rank, worker.books[versions.type].group),
        )

    def find(self, nodes: Tensor, times: Tensor) -> Tensor:
        """Returns the graph-wide row of each node's last version before its time. The worker must hold the nodes."""
        device = self.indptr.device
        local_nodes = nodes.to(device).long() - self.first_node
        starts = self.indptr[local_nodes]
        num_versions = self.indptr[local_nodes + 1] - starts
        cutoffs = visible_before(times.to(device), self.delay)
        num_visible: Tensor = kernels.on(device).count_before(starts, num_versions, self.times, cutoffs)
        return (self.first_row + starts + num_visible - 1).to(nodes.device)
