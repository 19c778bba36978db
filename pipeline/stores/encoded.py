"""One node type's encoded features in the cache: a dense table, or a sparse one if they are nearly all zeros."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import NodeSet
from partitioning.formats.manifest import Encoding
from partitioning.io import track
from partitioning.io.tasks import read_ahead
from pipeline.runtime.sparse import SparseTable, background_of, compressed
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.cache import Cache, Chunks

# A sparse step costs in proportion to the stored values of all sampled neighbours, and a dense one to the width.
MOST_SPARSE_DENSITY = 0.025
_MIN_SPARSE_WIDTH = 256
_DENSITY_SAMPLE_VALUES = 1 << 21
_FLOAT16_MAX = 65504.0


class Encoder(Protocol):
    """Turns the stored columns of nodes into a model's input rows. `NodeEncoder` implements it."""

    @property
    def encoding(self) -> Encoding: ...

    @property
    def cache_key(self) -> list[object]:
        """A JSON value that differs between any two encoders that could give different rows."""

    def standardized_zeros(self) -> Tensor:
        """Returns the row of a node whose columns are all zero."""

    def encode_shard(self, node_set: NodeSet, shard: int, in_edges: list[Adjacency]) -> Iterator[Tensor]:
        """Reads a shard, and returns an iterator over its nodes' float32 rows. Degrees come from `in_edges`."""


@dataclass(frozen=True)
class EncodedFeatures:
    """Reads the features of some shards from the cache, which it fills if need be."""

    node_set: NodeSet
    encoder: Encoder
    in_edges: list[Adjacency]  # for any degree features
    view_key: object  # a JSON value that identifies those edges
    cache: Cache

    @property
    def width(self) -> int:
        return self.encoder.encoding.width(self.node_set.num_features)

    def count_stored(self, shards: range) -> tuple[int, int]:
        """Estimates the density from the first rows: how many values a sparse table would store, out of how many."""
        if self.width < _MIN_SPARSE_WIDTH or not shards:
            return 0, 0

        def build() -> Chunks:
            background = self._background()
            num_stored = 0
            num_values = 0
            for rows in itertools.chain.from_iterable(map(self._encode_shard, shards)):
                num_stored += int((rows != background).sum())
                num_values += rows.numel()
                if num_values >= _DENSITY_SAMPLE_VALUES:
                    break
            return [{"counts": np.array([num_stored, num_values])}]

        arrays = self.cache.get(self._cache_key(shards, "density"), 0, build)
        num_stored, num_values = arrays["counts"].tolist()
        return num_stored, num_values

    def dense(self, shards: range, dtype: torch.dtype) -> Tensor:
        """Returns [nodes of the shards, width] in float16 or float32."""

        def build() -> Chunks:
            for rows in self._encode(shards):
                if dtype == torch.float16:
                    rows.clamp_(-_FLOAT16_MAX, _FLOAT16_MAX)
                yield {"rows": rows.to(dtype).numpy()}

        size = len(self.node_set.span(shards)) * self.width * dtype.itemsize
        return self.cache.get(self._cache_key(shards, str(dtype)), size, build)["rows"]

    def sparse(self, shards: range) -> SparseTable:
        """Returns the same rows in CSR form, as their differences from the background row."""
        background = self._background()

        def build() -> Chunks:
            return (compressed(rows, background) for rows in self._encode(shards))

        size = int(8 * MOST_SPARSE_DENSITY * len(self.node_set.span(shards)) * self.width)
        arrays = self.cache.get(self._cache_key(shards, "sparse"), size, build)
        return SparseTable.of_lengths(arrays["lengths"], arrays["columns"], arrays["values"], background)

    def _background(self) -> Tensor:
        return background_of(self.encoder.standardized_zeros())

    def _encode_shard(self, shard: int) -> Iterator[Tensor]:
        return self.encoder.encode_shard(self.node_set, shard, self.in_edges)

    def _encode(self, shards: range) -> Iterator[Tensor]:
        """Yields the rows a few at a time. The first chunk is empty, so that there is always one."""
        yield torch.empty(0, self.width)
        for chunks in track(read_ahead(self._encode_shard, shards), "load features", len(shards)):
            yield from chunks

    def _cache_key(self, shards: range, kind: str) -> list[object]:
        node_set = self.node_set
        span = node_set.span(shards)
        return [node_set.type, node_set.fingerprint, span.start, span.stop, self.encoder.cache_key, kind, self.view_key]
