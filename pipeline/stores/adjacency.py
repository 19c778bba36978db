"""The in-edges of a range of nodes in compressed sparse column (CSC) form."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import TIME, TRAIN, Edges, EdgeSet
from partitioning.formats.types import NodeType
from partitioning.io import track
from pipeline import kernels
from pipeline.runtime.exchange import Addressed
from pipeline.stores.book import PartitionBook, held_shards
from pipeline.stores.cache import Cache, release
from pipeline.stores.edge_splits import edge_splits
from pipeline.stores.view import View

EDGES_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 24}


@dataclass(frozen=True)
class Adjacency:
    """Neighbour lists: node `first + i` aggregates from the sources `indices[indptr[i] : indptr[i + 1]]`.

    A list is sorted by time if the edges have one, so that those before a time are a prefix, and otherwise by source.
    """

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

    def count_visible(self, nodes: Tensor, times: Tensor | None) -> Tensor:
        """Returns how many edges each node has, or had before its time. The result is on the nodes' device."""
        home = self.indptr.device
        rows = nodes.to(home) - self.first
        starts = self.indptr.index_select(0, rows)
        counts = self.indptr[1:].index_select(0, rows) - starts
        if times is not None and TIME in self.edata and len(self.indices):
            counts = kernels.on(home).count_before(starts, counts, self.edata[TIME], times.to(home))
        return counts.to(nodes.device)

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

    def linked(self, nodes: Tensor, candidates: Tensor) -> Tensor:
        """Returns [nodes, candidates] booleans, on the nodes' device: which are neighbours. It must have the nodes."""
        if not len(self.indices):
            return nodes.new_zeros(len(nodes), len(candidates), dtype=torch.bool)
        home = self.indices.device
        out: Tensor = kernels.on(home).linked(
            (nodes - self.first).to(home), candidates.to(home), self.indptr, self.indices
        )
        return out.to(nodes.device)

    def transposed(self, book: PartitionBook) -> "Adjacency":
        """Returns the out-edges of a worker's own nodes in `book`, given each one's in-edges. A collective."""
        span, packed = book.own_span, [torch.empty(0, dtype=torch.int64)]
        for edges, rows in book.group.pad_to_longest(self.edge_chunks(), (slice(0), packed[0])):
            src = self.indices[edges].long()
            packed += book.exchange.send(Addressed(book.owners(src), [src << 32 | rows + self.first]))
        ordered = torch.cat(packed).sort().values
        return Adjacency(
            span.start, torch.searchsorted(ordered, torch.arange(span.start, span.stop + 1) << 32), ordered.int()
        )

    def edata_at(self, positions: Tensor) -> dict[str, Tensor]:
        """Gathers every attribute of the edges at `positions`, onto that tensor's device. With no edges, all are 0."""
        if not len(self.indices):
            return {
                name: values.new_zeros(*positions.shape, *values.shape[1:], device=positions.device)
                for name, values in self.edata.items()
            }
        return {
            name: values.index_select(0, positions.flatten().to(values.device))
            .unflatten(0, positions.shape)
            .to(positions.device)
            for name, values in self.edata.items()
        }


def total_degrees(adjacencies: Iterable[Adjacency], span: range) -> Tensor:
    """Returns the in-degrees of a range of nodes, over all the relations that lead to their type."""
    return sum((each.slice(span).degrees() for each in adjacencies), torch.zeros(len(span), dtype=torch.int64))


def load_adjacency(
    edge_set: EdgeSet, view: View, cache: Cache, books: Mapping[NodeType, PartitionBook] | None = None
) -> Adjacency:
    """Returns the edges that `view` shows, memory-mapped from the cache, which is filled if need be.

    With `books` they are only those into the worker's own nodes, and this is a collective.
    """
    span = edge_set.dst.span(shards := held_shards(edge_set.dst, books))
    cache_key = [edge_set.type, edge_set.fingerprint, span.start, span.stop, view.cache_key(edge_set)]
    hides_edges, as_pairs = any(view.cache_key(edge_set)), view.pairs and edge_set.repeats

    @functools.cache
    def visible_bits() -> list[np.ndarray]:
        return [np.packbits(judged.split == TRAIN) for judged in edge_splits(view, edge_set, books)]

    if hides_edges and books:
        # The owners are asked before the entry is built. Waiting for them under the cache's lock could deadlock.
        found = cache.find(cache_key)
        if not books[edge_set.dst.type].group.total(found is None) and found:
            return Adjacency(span.start, found.pop("indptr"), found.pop("indices"), found)
        visible_bits()

    def arrays_of(edges: Edges) -> dict[str, np.ndarray]:
        return {"indices": edges.src} | {name: edges.edata[name] for name in edge_set.attributes if not as_pairs}

    def visible(shard: int, masks: Iterator[np.ndarray] | None) -> Iterator[Edges]:
        for edges in edge_set.read(shard):
            yield edges.where(np.unpackbits(next(masks), count=len(edges.src)).view(bool)) if masks else edges

    def build() -> Iterator[dict[str, np.ndarray]]:
        yield {"indptr": np.zeros(1, np.int64), **arrays_of(edge_set.empty())}
        total, masks = 0, iter(visible_bits()) if hides_edges else None
        for shard in track(shards, "load edges", len(shards)):
            nodes = np.arange(*edge_set.dst.offsets[shard : shard + 2], dtype=np.int32)
            ends = np.zeros(len(nodes), np.int64)
            batches = visible(shard, masks)
            if as_pairs or edge_set.timed:
                batches = map(_distinct_pairs if as_pairs else Edges.in_time_order, _in_whole_lists(batches))
            for edges in batches:
                ends += np.searchsorted(edges.dst, nodes, "right")
                yield arrays_of(edges)
            yield {"indptr": total + ends}
            total += int(ends[-1]) if len(ends) else 0

    size = 8 * len(span) + edge_set.bytes_per_edge * sum(edge_set.shard_sizes[shards.start : shards.stop])
    arrays = cache.get(cache_key, size, build)
    return Adjacency(span.start, arrays.pop("indptr"), arrays.pop("indices"), arrays)


def _in_whole_lists(batches: Iterable[Edges]) -> Iterator[Edges]:
    """Regroups edges so that those of one destination come together."""
    held: list[Edges] = []
    for edges in (each for each in batches if len(each.dst)):
        if last_list := int(np.searchsorted(edges.dst, edges.dst[-1])):
            yield Edges.joined([*held, edges.where(slice(last_list))])
            held = []
        held.append(edges.where(slice(last_list, None)))
    if held:
        yield Edges.joined(held)


def _distinct_pairs(edges: Edges) -> Edges:
    return edges.where((np.diff(edges.dst, prepend=-1) != 0) | (np.diff(edges.src, prepend=-1) != 0))
