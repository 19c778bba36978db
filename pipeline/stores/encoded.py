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
from pipeline.runtime.sparse import SparseTable
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.cache import Cache, Chunks

# A sparse step costs in proportion to the values of all sampled neighbours, and a dense one to the width.
MOST_SPARSE_DENSITY = 0.025
_NARROWEST_SPARSE = 256
_COUNTED_VALUES = 1 << 21
_FLOAT16_MAX = 65504.0
_READERS = 2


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
        """Returns how many values a sparse table would store of the first rows of `shards`, and how many they have."""
        if self.width < _NARROWEST_SPARSE or not shards:
            return 0, 0

        def count() -> Chunks:
            background, stored, values = self._background(), 0, 0
            pieces = (self.encoder.encode_shard(self.node_set, shard, self.in_edges) for shard in shards)
            for rows in itertools.chain.from_iterable(pieces):
                stored += int((rows != background).sum())
                values += rows.numel()
                if values >= _COUNTED_VALUES:
                    break
            return [{"counts": np.array([stored, values])}]

        stored, values = self.cache.get(self._key(shards, "density"), 0, count)["counts"].tolist()
        return stored, values

    def dense(self, shards: range, dtype: torch.dtype) -> Tensor:
        def build() -> Chunks:
            for rows in self._encode(shards):
                if dtype == torch.float16:
                    rows.clamp_(-_FLOAT16_MAX, _FLOAT16_MAX)
                yield {"rows": rows.to(dtype).numpy()}

        size = len(self.node_set.span(shards)) * self.width * dtype.itemsize
        return self.cache.get(self._key(shards, str(dtype)), size, build)["rows"]

    def sparse(self, shards: range) -> SparseTable:
        background = self._background()

        def build() -> Chunks:
            for rows in self._encode(shards):
                differences = rows.sub_(background).numpy().ravel()
                places = np.flatnonzero(differences != 0)
                row_of_value, columns = np.divmod(places, self.width)
                lengths = np.bincount(row_of_value, minlength=len(rows))
                yield {"lengths": lengths, "columns": columns.astype(np.int32), "values": differences[places]}

        size = int(8 * MOST_SPARSE_DENSITY * len(self.node_set.span(shards)) * self.width)
        arrays = self.cache.get(self._key(shards, "sparse"), size, build)
        return SparseTable.of_lengths(arrays["lengths"], arrays["columns"], arrays["values"], background)

    def _background(self) -> Tensor:
        """A column whose zero is far from its mean has none. It is mostly stored anyway, and would lose digits."""
        zeros = self.encoder.standardized_zeros()
        return zeros.where(zeros.abs() <= 1, 0)

    def _encode(self, shards: range) -> Iterator[Tensor]:
        """Yields the rows a few at a time. The first piece is empty, so that there is always one."""
        yield torch.empty(0, self.width)
        opened = read_ahead(
            lambda shard: self.encoder.encode_shard(self.node_set, shard, self.in_edges), shards, _READERS
        )
        for pieces in track(opened, "load features", len(shards)):
            yield from pieces

    def _key(self, shards: range, kind: str) -> list[object]:
        nodes, span = self.node_set, self.node_set.span(shards)
        return [nodes.type, nodes.fingerprint, span.start, span.stop, self.encoder.cache_key, kind, self.view_key]
