"""The in-edges of a run of nodes, as sorted neighbour lists."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from partitioning.graph import Graph
from partitioning.progress import track
from pipeline.stores.cache import Cache
from pipeline.stores.view import View


@dataclass(frozen=True)
class Adjacency:
    """Node `first + i` aggregates from `indices[indptr[i] : indptr[i + 1]]`."""

    first: int
    indptr: Tensor  # int64
    indices: Tensor  # int32
    weights: Tensor | None

    @property
    def nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + (0 if self.weights is None else self.weights.nbytes)

    def degrees(self) -> Tensor:
        return self.indptr.diff()

    def max_degree(self) -> int:
        return int(self.degrees().max()) if self.nodes else 0

    def of(self, span: range) -> "Adjacency":
        """The lists of some of these nodes, without a copy of the edges."""
        indptr = self.indptr[span.start - self.first : span.stop - self.first + 1]
        edges = slice(int(indptr[0]), int(indptr[-1]))
        weights = None if self.weights is None else self.weights[edges]
        return Adjacency(span.start, indptr - edges.start, self.indices[edges], weights)

    def to(self, device: torch.device) -> "Adjacency":
        weights = None if self.weights is None else self.weights.to(device)
        return Adjacency(self.first, self.indptr.to(device), self.indices.to(device), weights)


def load_adjacency(graph: Graph, shards: range, view: View, cache: Cache) -> Adjacency:
    def build() -> Iterator[dict[str, np.ndarray]]:
        yield {"indptr": np.zeros(1, np.int64), "indices": np.empty(0, np.int32), "weights": np.empty(0, np.float32)}
        total = 0
        for shard in track(shards, "load edges", len(shards)):
            nodes = np.arange(graph.offsets[shard], graph.offsets[shard + 1], dtype=np.int32)
            ends = np.zeros(len(nodes), np.int64)
            for edges in map(view.visible_edges, graph.read_edges(shard)):
                ends += np.searchsorted(edges.dst, nodes, "right")
                yield {"indices": edges.src} | ({} if edges.weight is None else {"weights": edges.weight})
            yield {"indptr": total + ends}
            total += int(ends[-1]) if len(ends) else 0

    span = graph.span(shards)
    size = 8 * len(span) + (4 + 4 * graph.weighted) * sum(graph.manifest["shards"][s]["edges"] for s in shards)
    arrays = cache.get(["edges", graph.fingerprint, span.start, span.stop, view.key], size, build)
    return Adjacency(span.start, arrays["indptr"], arrays["indices"], arrays["weights"] if graph.weighted else None)
