"""The partitioned graph's format, and its reader. docs/formats.md describes the files.

Nodes are numbered densely, shard after shard. A part is a run of consecutive shards; a shard is small enough to be
held in memory, but for its edges, which are streamed.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.inventory import Inventory
from partitioning.manifest import read_manifest
from partitioning.storage import Folder

TRAIN, VAL, TEST, UNUSED = 0, 1, 2, 3
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
MAX_NODES = 2**31 - 1
EDGES_PER_ROW_GROUP = 1 << 20
_SAMPLED_PARTS = 16


class Edges(NamedTuple):
    """Edges sorted by destination, then source."""

    dst: np.ndarray
    src: np.ndarray
    weight: np.ndarray | None

    def where(self, keep: np.ndarray) -> "Edges":
        return Edges(self.dst[keep], self.src[keep], None if self.weight is None else self.weight[keep])


def shard_file(table: str, shard: int) -> str:
    return f"{table}/shard-{shard:05}.parquet"


def category_column(name: str) -> str:
    """A name for a shard that no other column has, whatever letter case or dots the user's has."""
    return f"category_{name.casefold().encode().hex()}"


def pack_rows(rows: np.ndarray) -> pa.Array:
    """A float32 matrix as one binary value a row, which Parquet moves many times faster than lists."""
    data = pa.py_buffer(np.ascontiguousarray(rows, "<f4"))
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(4 * rows.shape[1]), len(rows), [None, data])


def unpack_rows(column: pa.ChunkedArray) -> np.ndarray:
    """The read-only matrix that `pack_rows` was given."""
    array, width = column.combine_chunks(), column.type.byte_width // 4
    values = np.frombuffer(array.buffers()[1] or b"", "<f4", len(array) * width, 4 * width * array.offset)
    return values.reshape(len(array), width)


@dataclass(frozen=True)
class Graph:
    folder: Folder
    manifest: dict[str, Any]

    @classmethod
    def open(cls, url: str) -> "Graph":
        return cls(Folder(url), read_manifest(Folder(url), "graph"))

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory.of(self.folder, "graph", self.manifest)

    @property
    def nodes(self) -> int:
        return int(self.manifest["nodes"])

    @property
    def edges(self) -> int:
        return int(self.manifest["edges"])

    @property
    def features(self) -> int:
        return int(self.manifest["features"])

    @property
    def categories(self) -> list[str]:
        return list(self.manifest["tables"]["categorical_columns"])

    @property
    def fingerprint(self) -> str:
        return str(self.manifest["fingerprint"])

    @property
    def weighted(self) -> bool:
        return bool(self.manifest["tables"]["weight_column"])

    @property
    def labelled(self) -> bool:
        return self.manifest["label_type"] is not None

    @property
    def shards(self) -> range:
        return range(len(self.manifest["shards"]))

    @cached_property
    def offsets(self) -> np.ndarray:
        """The first node of each shard, and then the number of nodes."""
        return np.cumsum([0] + [shard["nodes"] for shard in self.manifest["shards"]])

    def feature_name(self, feature: int) -> str:
        """Its column, and its place in that column's lists."""
        for name, width in zip(
            self.manifest["tables"]["feature_columns"], self.manifest["feature_widths"], strict=True
        ):
            if feature < width:
                return f"{name}[{feature}]" if width > 1 else str(name)
            feature -= width
        raise IndexError(feature)

    def span(self, shards: range) -> range:
        """The nodes of consecutive shards."""
        return range(int(self.offsets[shards.start]), int(self.offsets[shards.stop]))

    def read_nodes(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        with self._reading("nodes", shard, whole=columns is None or "features" in columns) as file:
            return file.read(columns, use_threads=False)

    def read_column(self, shards: range, name: str) -> pa.ChunkedArray:
        tables = [self.read_nodes(shard, [name]) for shard in shards] or [self.read_nodes(0, [name]).slice(0, 0)]
        return pa.concat_tables(tables)[name]

    def read_features(self, shard: int) -> np.ndarray:
        """[nodes, features] as given, in float32, with NaN where a value is missing."""
        if not self.features:
            return np.empty((self.manifest["shards"][shard]["nodes"], 0), np.float32)
        return unpack_rows(self.read_nodes(shard, ["features"])["features"])

    def by_shard(self, nodes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """The shards that have any of the sorted `nodes`, each with their rows in it."""
        for shard, here in enumerate(np.split(nodes, np.searchsorted(nodes, self.offsets[1:-1]))):
            if len(here):
                yield shard, here - self.offsets[shard]

    def take(self, nodes: np.ndarray, column: str) -> pa.ChunkedArray:
        """A column's values for some sorted nodes."""
        return pa.concat_tables(self.read_nodes(s, [column]).take(rows) for s, rows in self.by_shard(nodes))[column]

    def features_of(self, nodes: np.ndarray) -> np.ndarray:
        """Those of some sorted nodes."""
        rows = [self.read_features(shard)[rows] for shard, rows in self.by_shard(nodes)]
        return np.concatenate([np.empty((0, self.features), np.float32), *rows])

    def sample(self, count: int) -> np.ndarray:
        """Up to `count` sorted nodes that stand for all, from few shards. Within a part, the order is a hash's."""
        firsts = self.offsets[:: len(self.shards) // self.manifest["parts"]]
        parts = [range(*ends) for ends in itertools.pairwise(firsts)]
        if self.manifest["method"] == "hash":
            parts = [range(self.nodes)]
        parts = parts[:: -(-len(parts) // _SAMPLED_PARTS)]
        return np.concatenate([np.array(part[: -(-count // len(parts))], np.int64) for part in parts])

    def read_edges(self, shard: int) -> Iterator[Edges]:
        with self._reading("edges", shard, whole=True) as file:
            for batch in file.iter_batches(EDGES_PER_ROW_GROUP):
                weight = batch["weight"].to_numpy() if self.weighted else None
                yield Edges(batch["dst"].to_numpy(), batch["src"].to_numpy(), weight)

    @contextlib.contextmanager
    def _reading(self, table: str, shard: int, whole: bool) -> Iterator[pq.ParquetFile]:
        with self.inventory.parquet(name := shard_file(table, shard), whole) as file:
            if file.metadata.num_rows != self.manifest["shards"][shard][table]:
                raise self.inventory.error(name, "is not the file that the manifest describes")
            yield file
