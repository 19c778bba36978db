"""The reader of a partitioned graph. docs/formats.md describes the files.

A graph is node sets, one for each node type, and edge sets, one for each (source type, relation, destination type), as
a DGL heterograph is. The format has one of each today.

The nodes of a set are numbered from 0, shard after shard. A shard's nodes fit in memory, and the edges that lead to
them are streamed. A part, in the sense of --parts, is a range of consecutive shards.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.formats.inventory import Inventory
from partitioning.formats.manifest import GraphManifest
from partitioning.io import Folder

NodeType = str
EdgeType = tuple[NodeType, str, NodeType]
NODE_TYPE: NodeType = "node"
EDGE_TYPE: EdgeType = (NODE_TYPE, "edge", NODE_TYPE)
ID_HASH = "key"  # the column of a node shard that holds the hash of each id
WEIGHT = "weight"  # the edge attribute that --weight-column becomes
TRAIN, VAL, TEST, UNUSED = 0, 1, 2, 3
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
MAX_NODES = 2**31 - 1
EDGES_PER_ROW_GROUP = 1 << 20
_SAMPLED_PARTS = 16


class Edges(NamedTuple):
    """Some edges, sorted by destination and then source. `edata` has their attributes by name, as in DGL."""

    dst: np.ndarray
    src: np.ndarray
    edata: dict[str, np.ndarray]

    def where(self, keep: np.ndarray) -> "Edges":
        """Returns the edges that a boolean mask selects."""
        return Edges(self.dst[keep], self.src[keep], {name: values[keep] for name, values in self.edata.items()})


def shard_file(table: str, shard: int) -> str:
    """Returns the path, within a graph, of one shard of the table "nodes" or "edges"."""
    return f"{table}/shard-{shard:05}.parquet"


def category_column(name: str) -> str:
    """Returns the stored name of a categorical column. It is in hex, so that it can clash with no other column."""
    return f"category_{name.casefold().encode().hex()}"


def pack_rows(rows: np.ndarray) -> pa.Array:
    """Turns a float32 matrix into one binary value a row, which Parquet moves many times faster than lists."""
    data = pa.py_buffer(np.ascontiguousarray(rows, "<f4"))
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(4 * rows.shape[1]), len(rows), [None, data])


def unpack_rows(column: pa.ChunkedArray) -> np.ndarray:
    """Returns the matrix that `pack_rows` was given, read-only."""
    array, width = column.combine_chunks(), column.type.byte_width // 4
    values = np.frombuffer(array.buffers()[1] or b"", "<f4", len(array) * width, 4 * width * array.offset)
    return values.reshape(len(array), width)


@dataclass(frozen=True)
class _ShardedTable:
    """What node sets and edge sets have in common: one Parquet file for each shard."""

    table: ClassVar[str]

    inventory: Inventory
    fingerprint: str  # of the content, for the names of cached arrays
    shard_sizes: list[int]  # in rows

    @property
    def shards(self) -> range:
        return range(len(self.shard_sizes))

    @contextlib.contextmanager
    def _open(self, shard: int, whole: bool) -> Iterator[pq.ParquetFile]:
        with self.inventory.parquet(name := shard_file(self.table, shard), whole) as file:
            if file.metadata.num_rows != self.shard_sizes[shard]:
                raise self.inventory.error(name, "is not the file that the manifest describes")
            yield file


@dataclass(frozen=True)
class NodeSet(_ShardedTable):
    """The nodes of one type, with their ids, features, labels and split."""

    table = "nodes"

    type: NodeType
    feature_columns: dict[str, int]  # each with its number of values
    categorical_columns: list[str]
    label_type: str | None  # in Arrow's words; None if there are no labels
    clusters: int  # the parts that --method made, or 1 if all nodes are in the order of their id hashes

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

    def read(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        """Reads some columns of a shard, or all."""
        with self._open(shard, whole=columns is None or "features" in columns) as file:
            return file.read(columns, use_threads=False)

    def read_column(self, name: str, shards: range | None = None) -> pa.ChunkedArray:
        """Reads one column of a range of shards, or of all."""
        tables = [self.read(shard, [name]) for shard in (self.shards if shards is None else shards)]
        return pa.concat_tables(tables or [self.read(0, [name]).slice(0, 0)])[name]

    def read_features(self, shard: int) -> np.ndarray:
        """Reads a shard's numeric features, unscaled, as [nodes, features] in float32. NaN is a missing value."""
        if not self.num_features:
            return np.empty((self.shard_sizes[shard], 0), np.float32)
        return unpack_rows(self.read(shard, ["features"])["features"])

    def by_shard(self, nodes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each shard that has any of the sorted `nodes`, with their row numbers in it."""
        for shard, here in enumerate(np.split(nodes, np.searchsorted(nodes, self.offsets[1:-1]))):
            if len(here):
                yield shard, here - self.offsets[shard]

    def take(self, nodes: np.ndarray, column: str) -> pa.ChunkedArray:
        """Reads one column for some sorted nodes."""
        return pa.concat_tables(self.read(shard, [column]).take(rows) for shard, rows in self.by_shard(nodes))[column]

    def take_features(self, nodes: np.ndarray) -> np.ndarray:
        """Reads the numeric features of some sorted nodes."""
        rows = [self.read_features(shard)[rows] for shard, rows in self.by_shard(nodes)]
        return np.concatenate([np.empty((0, self.num_features), np.float32), *rows])

    def sample(self, count: int) -> np.ndarray:
        """Returns up to `count` sorted nodes that are typical of all, from few shards.

        The nodes of a cluster are in the order of their id hashes, so its first nodes are a random sample of it.
        """
        firsts = self.offsets[:: len(self.shards) // self.clusters]
        clusters = [range(*ends) for ends in itertools.pairwise(firsts)][:: -(-self.clusters // _SAMPLED_PARTS)]
        return np.concatenate([np.array(nodes[: -(-count // len(clusters))], np.int64) for nodes in clusters])


@dataclass(frozen=True)
class EdgeSet(_ShardedTable):
    """The edges of one relation. Shard i holds those that lead to the nodes in shard i of `dst`."""

    table = "edges"

    type: EdgeType
    dst: NodeSet
    attributes: list[str]  # the float32 columns that each edge has beside its ends

    @property
    def num_edges(self) -> int:
        return sum(self.shard_sizes)

    @property
    def bytes_per_edge(self) -> int:
        """The size of an edge in an adjacency list: its source and its attributes."""
        return 4 + 4 * len(self.attributes)

    def empty(self) -> Edges:
        """Returns no edges, in arrays of the types that `read` gives."""
        nodes = np.empty(0, np.int32)
        return Edges(nodes, nodes, {name: np.empty(0, np.float32) for name in self.attributes})

    def read(self, shard: int) -> Iterator[Edges]:
        """Streams a shard's edges, about a million at a time."""
        with self._open(shard, whole=True) as file:
            for batch in file.iter_batches(EDGES_PER_ROW_GROUP):
                edata = {name: batch[name].to_numpy() for name in self.attributes}
                yield Edges(batch["dst"].to_numpy(), batch["src"].to_numpy(), edata)


class Graph:
    """A partitioned graph in a folder, as its node sets and edge sets. Opening it reads only the manifest."""

    def __init__(self, folder: Folder, manifest: GraphManifest) -> None:
        self.folder, self.manifest = folder, manifest
        files, tables, shards = (manifest.inventory(folder), manifest.fingerprint), manifest.tables, manifest.shards
        nodes = NodeSet(
            *files,
            shard_sizes=[shard.nodes for shard in shards],
            type=NODE_TYPE,
            feature_columns=manifest.feature_columns,
            categorical_columns=list(tables.categorical_columns),
            label_type=manifest.label_type,
            clusters=1 if manifest.method == "hash" else manifest.parts,
        )
        attributes = [WEIGHT] if tables.weight_column else []
        self.node_sets = {NODE_TYPE: nodes}
        self.edge_sets = {EDGE_TYPE: EdgeSet(*files, [shard.edges for shard in shards], EDGE_TYPE, nodes, attributes)}

    @classmethod
    def open(cls, folder: Folder) -> Self:
        return cls(folder, GraphManifest.read(folder))

    @property
    def nodes(self) -> NodeSet:
        """The node set of a graph that has only one."""
        (only,) = self.node_sets.values()
        return only

    @property
    def edges(self) -> EdgeSet:
        """The edge set of a graph that has only one."""
        (only,) = self.edge_sets.values()
        return only
