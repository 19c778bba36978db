"""The in-edges of a range of nodes in compressed sparse column (CSC) form."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import EdgeSet
from partitioning.io import track
from pipeline.stores.book import PartitionBook
from pipeline.stores.cache import Cache, release
from pipeline.stores.view import View

EDGES_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 24}


@dataclass(frozen=True)
class Adjacency:
    """Neighbour lists: node `first + i` aggregates from the sorted sources `indices[indptr[i] : indptr[i + 1]]`."""

    first: int
    indptr: Tensor  # int64
    indices: Tensor  # int32
    edata: dict[str, Tensor] = field(default_factory=dict)  # the edges' attributes, in the order of `indices`

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.indptr, self.indices, *self.edata.values()))

    def degrees(self) -> Tensor:
        return self.indptr.diff()

    def max_degree(self) -> int:
        return int(self.degrees().max()) if self.num_nodes else 0

    def to(self, device: torch.device) -> "Adjacency":
        edata = {name: values.to(device) for name, values in self.edata.items()}
        return Adjacency(self.first, self.indptr.to(device), self.indices.to(device), edata)

    def source_chunks(self) -> Iterator[Tensor]:
        """Yields `indices` a piece at a time, and keeps only that piece of a mapped file in memory."""
        for sources in self.indices.split(EDGES_AT_ONCE[self.indices.device.type]):
            yield sources
            release(sources)

    def edge_chunks(self, rows: slice | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yields the in-edges of `rows`, or of all, as slices of `indices`, each with its edges' destination rows."""
        indptr, rows, step = self.indptr, rows or slice(0, self.num_nodes), EDGES_AT_ONCE[self.indptr.device.type]
        for start in range(int(indptr[rows.start]), end := int(indptr[rows.stop]), step):
            stop = min(start + step, end)
            low, high = torch.searchsorted(indptr, indptr.new_tensor([start, stop - 1]), right=True).tolist()
            counts = indptr[low - 1 : high + 1].clamp(start, stop).diff()
            yield slice(start, stop), torch.repeat_interleave(counts) + (low - 1)

    def slice(self, span: range) -> "Adjacency":
        """Returns the lists of a range of these nodes, without copying the edges."""
        indptr = self.indptr[span.start - self.first : span.stop - self.first + 1]
        start, stop = int(indptr[0]), int(indptr[-1])
        edata = {name: values[start:stop] for name, values in self.edata.items()}
        return Adjacency(span.start, indptr - start, self.indices[start:stop], edata)

    def edata_at(self, positions: Tensor) -> dict[str, Tensor]:
        """Gathers every attribute of the edges at `positions`, onto that tensor's device. With no edges, all are 0."""
        if not len(self.indices):
            return {
                name: values.new_zeros(*positions.shape, *values.shape[1:], device=positions.device)
                for name, values in self.edata.items()
            }
        return {name: values[positions.to(values.device)].to(positions.device) for name, values in self.edata.items()}


def load_adjacency(
    edge_set: EdgeSet, shards: range, view: View, cache: Cache, book: PartitionBook | None = None
) -> Adjacency:
    """Returns the edges of `shards` that `view` shows, memory-mapped from the cache, which is filled if need be.

    The shards are all of them, or else a worker's own in `book`. With a book this is a collective.
    """
    span = edge_set.dst.span(shards)
    cache_key = [edge_set.type, edge_set.fingerprint, span.start, span.stop, view.cache_key]

    @functools.cache
    def visible_bits() -> list[np.ndarray]:
        return [np.packbits(edges.visible) for edges in view.judge_edges(edge_set, shards, book)]

    if view.hides_edges and book:
        # The owners are asked before the entry is built. Waiting for them under the cache's lock could deadlock.
        found = cache.find(cache_key)
        if not book.group.total(found is None) and found:
            return Adjacency(span.start, found.pop("indptr"), found.pop("indices"), found)
        visible_bits()

    def build() -> Iterator[dict[str, np.ndarray]]:
        yield {"indptr": np.zeros(1, np.int64), "indices": np.empty(0, np.int32), **edge_set.empty().edata}
        total, masks = 0, iter(visible_bits()) if view.hides_edges else None
        for shard in track(shards, "load edges", len(shards)):
            nodes = np.arange(*edge_set.dst.offsets[shard : shard + 2], dtype=np.int32)
            ends = np.zeros(len(nodes), np.int64)
            for edges in edge_set.read(shard):
                edges = edges.where(np.unpackbits(next(masks), count=len(edges.src)).view(bool)) if masks else edges
                ends += np.searchsorted(edges.dst, nodes, "right")
                yield {"indices": edges.src, **edges.edata}
            yield {"indptr": total + ends}
            total += int(ends[-1]) if len(ends) else 0

    size = 8 * len(span) + edge_set.bytes_per_edge * sum(edge_set.shard_sizes[shards.start : shards.stop])
    arrays = cache.get(cache_key, size, build)
    return Adjacency(span.start, arrays.pop("indptr"), arrays.pop("indices"), arrays)
