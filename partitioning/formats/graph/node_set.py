"""Reads the stored nodes of one type."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from partitioning.formats.graph.columns import FEATURES, ID_HASH, REMAINDERS, TIMESTAMPS, unpack_remainders, unpack_rows
from partitioning.formats.graph.sharded import ShardedTable
from partitioning.formats.id_hashes import HashIndex, shard_of
from partitioning.formats.types import NodeType
from partitioning.io import handover

MAX_NODES = 2**31 - 1
_SAMPLED_PARTS = 16


@dataclass(frozen=True)
class NodeSet(ShardedTable):
    """The nodes of one type, with their ids, features, labels and split."""

    type: NodeType
    feature_columns: dict[str, int]  # each with its number of values
    categorical_columns: list[str]
    text_columns: list[str]
    timestamp_columns: list[str]
    label_type: str | None  # in Arrow's words; None if there are no labels
    clusters: int  # the parts that --method made, or 1 if all nodes are in the order of their id hashes
    version_counts: list[int] | None  # if its table holds versions: the rows in each shard of those
    delay: float  # from a version's time until it is visible

    @cached_property
    def offsets(self) -> np.ndarray:
        """The first node of each shard, and then the number of nodes."""
        return np.cumsum([0, *self.shard_sizes])

    @property
    def num_nodes(self) -> int:
        return int(self.offsets[-1])

    @property
    def num_features(self) -> int:
        """The number of numeric features. Categorical columns do not count."""
        return sum(self.feature_columns.values())

    def feature_name(self, feature: int) -> str:
        """Returns the user's name for a feature: its column, and its place there if the column holds lists."""
        for name, width in self.feature_columns.items():
            if feature < width:
                return f"{name}[{feature}]" if width > 1 else name
            feature -= width
        raise IndexError(feature)

    def span(self, shards: range | int) -> range:
        """Returns the nodes of one shard, or of a range of shards."""
        shards = range(shards, shards + 1) if isinstance(shards, int) else shards
        return range(int(self.offsets[shards.start]), int(self.offsets[shards.stop]))

    def node_span(self, shard: int) -> range:
        """Returns the nodes that a shard's rows belong to. Only with versions is that not its `span`."""
        return self.span(shard)

    def node_of_each_row(self, shard: int) -> np.ndarray | slice:
        """Returns what picks, from an array over a shard's `node_span`, the entry for each of its rows."""
        return slice(None)

    def read(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        """Reads some columns of a shard, or all."""
        table = handover.get(self._handover_key(shard))
        if table is not None:
            return table if columns is None else table.select([name for name in columns if name in table.column_names])
        with self._open(shard, whole=columns is None or FEATURES in columns) as file:
            return file.read(columns, use_threads=False)

    def read_column(self, name: str, shards: range | None = None) -> pa.ChunkedArray:
        """Reads one column of a range of shards, or of all."""
        tables = [self.read(shard, [name]) for shard in (self.shards if shards is None else shards)]
        return pa.concat_tables(tables or [self.read(0, [name]).slice(0, 0)])[name]

    def read_features(self, shard: int) -> np.ndarray:
        """Reads a shard's numeric features, unscaled, as [nodes, features]. NaN is a missing value.

        They are float32, or float64 if any is too large for that to keep its differences.
        """
        if not self.num_features:
            return np.empty((self.shard_sizes[shard], 0), np.float32)
        table = self.read(shard, [FEATURES, REMAINDERS])
        features = unpack_rows(table[FEATURES])
        if REMAINDERS in table.column_names:
            features = features + unpack_remainders(table[REMAINDERS], self.num_features)
        return features

    def read_timestamps(self, shards: range) -> np.ndarray:
        """Reads the timestamp features of some shards, as [nodes, columns] times. NaN is a missing one."""
        return unpack_rows(self.read_column(TIMESTAMPS, shards), "<f8")

    def by_shard(self, nodes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each shard that has any of the sorted `nodes`, with their row numbers in it."""
        for shard, here in enumerate(np.split(nodes, np.searchsorted(nodes, self.offsets[1:-1]))):
            if len(here):
                yield shard, here - self.offsets[shard]

    def take(self, nodes: np.ndarray, column: str) -> pa.ChunkedArray:
        """Reads one column for some sorted nodes."""
        tables = [self.read(shard, [column]).take(rows) for shard, rows in self.by_shard(nodes)]
        return pa.concat_tables(tables)[column] if tables else self.read_column(column, range(0))

    def find(self, id_hashes: np.ndarray) -> np.ndarray:
        """Returns the node that has each of some distinct id hashes, or -1."""
        index = HashIndex(id_hashes)
        nodes = np.full(len(id_hashes), -1)
        shards = np.unique(shard_of(id_hashes, len(self.shards))) if self.clusters == 1 else self.shards
        for shard in shards:
            found = index.find(self.read(shard, [ID_HASH])[0].to_numpy())
            nodes[found[found >= 0]] = self.offsets[shard] + np.flatnonzero(found >= 0)
        return nodes

    def take_features(self, nodes: np.ndarray) -> np.ndarray:
        """Reads the numeric features of some sorted nodes."""
        rows = [self.read_features(shard)[rows] for shard, rows in self.by_shard(nodes)]
        return np.concatenate([np.empty((0, self.num_features), np.float32), *rows])

    def sample(self, count: int) -> np.ndarray:
        """Returns up to `count` sorted nodes that are typical of all, from few shards.

        The nodes of a cluster are in the order of their id hashes, so its first nodes are a random sample of it.
        """
        firsts = self.offsets[:: len(self.shards) // self.clusters]
        clusters = [range(*ends) for ends in itertools.pairwise(firsts)]
        clusters = clusters[:: math.ceil(self.clusters / _SAMPLED_PARTS)]
        per_cluster = math.ceil(count / len(clusters))
        return np.concatenate([np.array(nodes[:per_cluster], np.int64) for nodes in clusters])
