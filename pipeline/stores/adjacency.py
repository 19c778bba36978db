"""The in-edges of a range of nodes in compressed sparse column (CSC) form, and the views that hide some edges."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import Edges, EdgeSet
from partitioning.formats.id_hashes import mix
from partitioning.io import track
from pipeline.stores.cache import Cache

HELD_OUT_FRACTION = 0.05


@dataclass(frozen=True)
class View:
    """Which edges are visible: not those of `hidden` nodes, nor those held out for validation. `View()` shows all."""

    hidden: np.ndarray | None = None  # bool, for every node: the validation and test nodes
    id_hashes: np.ndarray | None = None  # uint32, for every node. With them, some edges are held out

    @property
    def cache_key(self) -> list[bool | str]:
        """A JSON value that, with the graph's fingerprint, identifies the view."""
        return [self.hidden is not None, self.id_hashes is not None and "held out by id"]

    def pair_hashes(self, edges: Edges) -> np.ndarray:
        """Hashes each edge's two ids, so that an edge is held out in both directions, and in tomorrow's graph too."""
        assert self.id_hashes is not None
        src, dst = self.id_hashes[edges.src], self.id_hashes[edges.dst]
        return mix(np.minimum(src, dst).astype(np.uint64) << np.uint64(32) | np.maximum(src, dst))

    def visible_edges(self, edges: Edges) -> Edges:
        """Returns the edges that training may see."""
        return self._select(edges, held_out=False) if any(self.cache_key) else edges

    def held_out_edges(self, edges: Edges) -> Edges:
        """Returns the edges that are held out for link prediction, but for those of hidden nodes."""
        return self._select(edges, held_out=True)

    def _select(self, edges: Edges, held_out: bool) -> Edges:
        keep = np.full(len(edges.src), not held_out)
        if self.id_hashes is not None:
            keep ^= self.pair_hashes(edges) < np.uint64(HELD_OUT_FRACTION * 2**64)
        if self.hidden is not None:
            keep &= ~(self.hidden[edges.src] | self.hidden[edges.dst])
        return edges.where(keep)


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

    def slice(self, span: range) -> "Adjacency":
        """Returns the lists of a range of these nodes, without copying the edges."""
        indptr = self.indptr[span.start - self.first : span.stop - self.first + 1]
        start, stop = int(indptr[0]), int(indptr[-1])
        edata = {name: values[start:stop] for name, values in self.edata.items()}
        return Adjacency(span.start, indptr - start, self.indices[start:stop], edata)

    def to(self, device: torch.device) -> "Adjacency":
        edata = {name: values.to(device) for name, values in self.edata.items()}
        return Adjacency(self.first, self.indptr.to(device), self.indices.to(device), edata)

    def edata_at(self, positions: Tensor) -> dict[str, Tensor]:
        """Gathers every attribute of the edges at `positions`, onto that tensor's device. With no edges, all are 0."""
        if not len(self.indices):
            return {
                name: values.new_zeros(*positions.shape, *values.shape[1:], device=positions.device)
                for name, values in self.edata.items()
            }
        return {name: values[positions.to(values.device)].to(positions.device) for name, values in self.edata.items()}


def load_adjacency(edge_set: EdgeSet, shards: range, view: View, cache: Cache) -> Adjacency:
    """Returns the edges of `shards` that `view` shows, memory-mapped from the cache, which is filled if need be."""

    def build() -> Iterator[dict[str, np.ndarray]]:
        yield {"indptr": np.zeros(1, np.int64), "indices": np.empty(0, np.int32), **edge_set.empty().edata}
        total = 0
        for shard in track(shards, "load edges", len(shards)):
            nodes = np.arange(*edge_set.dst.offsets[shard : shard + 2], dtype=np.int32)
            ends = np.zeros(len(nodes), np.int64)
            for edges in map(view.visible_edges, edge_set.read(shard)):
                ends += np.searchsorted(edges.dst, nodes, "right")
                yield {"indices": edges.src, **edges.edata}
            yield {"indptr": total + ends}
            total += int(ends[-1]) if len(ends) else 0

    span = edge_set.dst.span(shards)
    size = 8 * len(span) + edge_set.bytes_per_edge * sum(edge_set.shard_sizes[shards.start : shards.stop])
    arrays = cache.get([edge_set.type, edge_set.fingerprint, span.start, span.stop, view.cache_key], size, build)
    return Adjacency(span.start, arrays.pop("indptr"), arrays.pop("indices"), arrays)
