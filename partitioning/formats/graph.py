"""The reader of a partitioned graph. docs/formats.md describes the files.

A graph is node sets, one for each node type, and edge sets, one for each (source type, relation, destination type), as
a DGL heterograph is. A graph made without types has one node set, and one edge set unless it has --both-directions.

The nodes of a set are numbered from 0, shard after shard. A shard's nodes fit in memory, and the edges that lead to
them are streamed. A part, in the sense of --parts, is a range of consecutive shards.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from partitioning.formats.id_hashes import HashIndex, shard_of
from partitioning.formats.inventory import Inventory
from partitioning.formats.manifest import GraphManifest
from partitioning.formats.times import visible_before
from partitioning.formats.types import EDGE_TYPE, EdgeType, NodeType, RelationSchema, known_name
from partitioning.io import Folder, InputError, handover, listed

ID_HASH = "key"  # the column of a node shard that holds the hash of each id
WEIGHT = "weight"  # the edge attribute that --weight-column becomes
SPLIT = "split"  # the column that --edge-split-column becomes, which only views read
TIME = "time"  # the edge attribute that --time-column becomes
TIE = "tie"  # a hash of an edge's ids and attributes, which orders the edges of one time, or of one pair
FEATURES, CATEGORIES, TIMESTAMPS = "features", "categories", "timestamps"  # the kinds of feature, a row of each
REMAINDERS = "remainders"  # of a node's large features: what float32 has lost of them
TRAIN, VAL, TEST, UNUSED = 0, 1, 2, 3
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
MAX_NODES = 2**31 - 1
EDGES_PER_ROW_GROUP = 1 << 20
_SAMPLED_PARTS = 16
_NARROW_EDGE = 32  # bytes


class Edges(NamedTuple):
    """Some edges, sorted by destination and then source. `edata` has their attributes by name, as in DGL."""

    dst: np.ndarray
    src: np.ndarray
    edata: dict[str, np.ndarray]

    def where(self, keep: np.ndarray | slice) -> "Edges":
        """Returns the edges that a boolean mask, a slice or an array of positions selects."""
        return Edges(self.dst[keep], self.src[keep], {name: values[keep] for name, values in self.edata.items()})

    def in_time_order(self) -> "Edges":
        """Returns them with each destination's sorted by time, if they have times."""
        return self.where(np.lexsort((self.edata[TIE], self.edata[TIME], self.dst))) if TIME in self.edata else self

    @classmethod
    def joined(cls, pieces: Sequence["Edges"]) -> "Edges":
        dst, src, edatas = zip(*pieces, strict=True)
        edata = {name: np.concatenate([each[name] for each in edatas]) for name in edatas[0]}
        return cls(np.concatenate(dst), np.concatenate(src), edata)


def edge_columns_dtype(relation: RelationSchema) -> np.dtype:
    """Returns a structured type with a field for each column that a relation's edges have beside their ends."""
    tables, fields = relation.tables, list[tuple[Any, ...]]()
    fields += [(WEIGHT, "<f4")] * bool(tables.weight_column) + [(SPLIT, "i1")] * bool(tables.edge_split_column)
    fields += [(TIME, "<f8")] * bool(tables.time_column) + [(TIE, "<i8")] * relation.has_inputs
    rows = [
        (FEATURES, "<f8", sum(relation.feature_columns.values())),
        (CATEGORIES, "<i8", sum(relation.categorical_columns.values())),  # the values' hashes, and 0 for none
        (TIMESTAMPS, "<f8", len(relation.timestamp_columns)),
    ]
    return np.dtype(fields + [(name, kind, (width,)) for name, kind, width in rows if width])


def fewer_if_wide(edges: int, columns: np.dtype) -> int:
    """Scales down a number of edges to hold at once, if they have many features."""
    return max(edges // max(-(-columns.itemsize // _NARROW_EDGE), 1), 1)


def node_table(node_type: NodeType, typed: bool) -> str:
    """Returns the folder, within a graph, of a node set's shards."""
    return f"nodes/{node_type}" if typed else "nodes"


def version_table(nodes: str) -> str:
    """Returns the folder of all versions of the nodes whose `node_table` is given."""
    return nodes.replace("nodes", "versions", 1)


def edge_table(edge_type: EdgeType, typed: bool) -> str:
    """Returns the folder, within a graph, of an edge set's shards."""
    return f"edges/{edge_type[1]}" if typed or edge_type != EDGE_TYPE else "edges"


def shard_file(table: str, shard: int) -> str:
    """Returns the path, within a graph, of one shard of a `node_table` or an `edge_table`."""
    return f"{table}/shard-{shard:05}.parquet"


def category_column(name: str) -> str:
    """Returns the stored name of a categorical column. It is in hex, so that it can clash with no other column."""
    return f"category_{name.casefold().encode().hex()}"


def category_entries(column: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Returns each row's distinct values in a categorical column of strings or of lists, after their sorted rows."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not pa.types.is_list(column.type):
        return np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False)), column.drop_null()
    words = column.flatten().dictionary_encode()
    known = pc.not_equal(column.flatten(), "").fill_null(False).to_numpy(zero_copy_only=False)
    entries = np.unique(
        (pc.list_parent_indices(column).to_numpy() << 32 | words.indices.fill_null(0).to_numpy())[known]
    )
    return entries >> 32, words.dictionary.take(entries & (2**32 - 1))


def pack_rows(rows: np.ndarray, dtype: DTypeLike = "<f4") -> pa.Array:
    """Turns a matrix into one binary value a row, which Parquet moves many times faster than lists."""
    rows = np.ascontiguousarray(rows, dtype)
    return pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(rows.itemsize * rows.shape[1]), len(rows), [None, pa.py_buffer(rows)]
    )


def unpack_rows(column: pa.ChunkedArray | pa.Array, dtype: DTypeLike = "<f4") -> np.ndarray:
    """Returns the matrix that `pack_rows` was given, read-only."""
    array, size = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column, column.type.byte_width
    width = size // np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array) * width, size * array.offset).reshape(
        len(array), width
    )


def pack_remainders(remainders: np.ndarray) -> pa.Array:
    """Turns a matrix that is mostly zeros into a list, for each row, of the other values and their places."""
    rows, places = remainders.nonzero()
    entries = pa.StructArray.from_arrays(
        [places.astype(np.int32), remainders[rows, places].astype(np.float32)], ["place", "value"]
    )
    return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(len(remainders) + 1)).astype(np.int32), entries)


def unpack_remainders(column: pa.ChunkedArray, width: int) -> np.ndarray:
    """Returns the matrix that `pack_remainders` was given, in float64."""
    lists, matrix = column.combine_chunks(), np.zeros((len(column), width))
    places, values = (each.to_numpy() for each in lists.flatten().flatten())
    matrix[lists.value_parent_indices().to_numpy(), places] = values
    return matrix


@dataclass(frozen=True)
class _ShardedTable:
    """What node sets and edge sets have in common: one Parquet file for each shard."""

    inventory: Inventory
    fingerprint: str  # of the content, for the names of cached arrays
    table: str
    shard_sizes: list[int]  # in rows

    @property
    def shards(self) -> range:
        return range(len(self.shard_sizes))

    def _handover_key(self, shard: int) -> str:
        """Names what the shard's file was written from, which this process may still have."""
        return str(self.inventory.files[shard_file(self.table, shard)].get("sha256"))

    @contextlib.contextmanager
    def _open(self, shard: int, whole: bool) -> Iterator[pq.ParquetFile]:
        with self.inventory.parquet(name := shard_file(self.table, shard), whole) as file:
            if file.metadata.num_rows != self.shard_sizes[shard]:
                raise self.inventory.error(name, "is not the file that the manifest describes")
            yield file


@dataclass(frozen=True)
class NodeSet(_ShardedTable):
    """The nodes of one type, with their ids, features, labels and split."""

    type: NodeType
    feature_columns: dict[str, int]  # each with its number of values
    categorical_columns: list[str]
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
        if (table := handover.get(self._handover_key(shard))) is not None:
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
        return (
            features + unpack_remainders(table[REMAINDERS], self.num_features)
            if REMAINDERS in table.column_names
            else features
        )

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
        index, nodes = HashIndex(id_hashes), np.full(len(id_hashes), -1)
        for shard in np.unique(shard_of(id_hashes, len(self.shards))) if self.clusters == 1 else self.shards:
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
        clusters = [range(*ends) for ends in itertools.pairwise(firsts)][:: -(-self.clusters // _SAMPLED_PARTS)]
        return np.concatenate([np.array(nodes[: -(-count // len(clusters))], np.int64) for nodes in clusters])


@dataclass(frozen=True)
class EdgeSet(_ShardedTable):
    """The edges of one relation, in one direction. Shard i holds those that lead to the nodes in shard i of `dst`."""

    type: EdgeType
    src: NodeSet
    dst: NodeSet
    relation: str
    reverse: EdgeType | None  # has the same edges turned round: this set itself if undirected, and none if directed
    columns: np.dtype  # its `edge_columns_dtype`
    split: dict[str, int] | None  # the number of edges of each, if the user has split them
    delay: float  # from an edge's time until it is visible: a day, if edges are dated by the day

    @property
    def num_edges(self) -> int:
        return sum(self.shard_sizes)

    @property
    def attributes(self) -> list[str]:
        """The columns that an edge's message depends on."""
        return [name for name in self.columns.names or () if name not in (SPLIT, TIE)]

    @property
    def timed(self) -> bool:
        return TIME in self.attributes

    @property
    def repeats(self) -> bool:
        """Whether a pair of nodes may have several edges."""
        return TIE in (self.columns.names or ())

    @property
    def both_directions(self) -> tuple[EdgeType, ...]:
        """Its own edge type, and then that of its reverse if that is another."""
        return tuple(dict.fromkeys([self.type, self.reverse or self.type]))

    @property
    def bytes_per_edge(self) -> int:
        """The size of an edge in an adjacency list: its source and its attributes."""
        return 4 + sum(self.columns[name].itemsize for name in self.attributes)

    def empty(self) -> Edges:
        """Returns no edges, in arrays of the types that `read` gives."""
        nodes, data = np.empty(0, np.int32), np.empty(0, self.columns)
        return Edges(nodes, nodes, {name: data[name] for name in self.columns.names or ()})

    def read(self, shard: int) -> Iterator[Edges]:
        """Streams a shard's edges, up to about a million at a time."""
        for batch in self._row_groups(shard):
            edata = {
                name: unpack_rows(batch[name], like.dtype) if like.ndim > 1 else batch[name].to_numpy()
                for name, like in self.empty().edata.items()
            }
            yield Edges(batch["dst"].to_numpy(), batch["src"].to_numpy(), edata)

    def _row_groups(self, shard: int) -> Iterator[pa.RecordBatch]:
        if kept := handover.take(self._handover_key(shard)):
            yield from (batch.set_column(0, "dst", pc.run_end_decode(batch["dst"])) for batch in kept)
            return
        with self._open(shard, whole=True) as file:
            yield from file.iter_batches(fewer_if_wide(EDGES_PER_ROW_GROUP, self.columns))

    def into(self, nodes: np.ndarray) -> Edges:
        """Reads all edges that lead to some sorted nodes."""
        found = [self.empty()]
        for shard, rows in self.dst.by_shard(nodes):
            found += [edges.where(np.isin(edges.dst, rows + self.dst.offsets[shard])) for edges in self.read(shard)]
        return Edges.joined(found)


class Graph:
    """A partitioned graph in a folder, as its node sets and edge sets. Opening it reads only the manifest."""

    def __init__(self, folder: Folder, manifest: GraphManifest) -> None:
        self.folder, self.manifest, self.typed = folder, manifest, manifest.typed
        files, following = (manifest.inventory(folder), manifest.fingerprint), iter(manifest.shards)
        shards = {name: list(itertools.islice(following, facts.shards)) for name, facts in manifest.node_types.items()}
        self.node_sets = {
            name: NodeSet(
                *files,
                table=node_table(name, self.typed),
                shard_sizes=[shard.nodes for shard in shards[name]],
                type=name,
                feature_columns=facts.feature_columns,
                categorical_columns=list(facts.tables.categorical_columns),
                timestamp_columns=facts.timestamp_columns,
                label_type=facts.label_type,
                clusters=1 if manifest.method == "hash" else manifest.parts,
                version_counts=[shard.versions for shard in shards[name]] if facts.versioned else None,
                delay=facts.delay,
            )
            for name, facts in manifest.node_types.items()
        }
        self.edge_sets = {
            edge_type: EdgeSet(
                *files,
                table=edge_table(edge_type, self.typed),
                shard_sizes=[shard.edges_by_relation[edge_type[1]] for shard in shards[edge_type[2]]],
                type=edge_type,
                src=self.node_sets[edge_type[0]],
                dst=self.node_sets[edge_type[2]],
                relation=name,
                reverse=reverse if facts.undirected or reverse != edge_type else None,
                columns=edge_columns_dtype(facts),
                split=facts.split if facts.tables.edge_split_column else None,
                delay=facts.delay,
            )
            for name, facts in manifest.relations.items()
            for edge_type, reverse in zip(facts.edge_types(name), facts.edge_types(name)[::-1], strict=True)
        }

    @classmethod
    def open(cls, folder: Folder) -> Self:
        return cls(folder, GraphManifest.read(folder))

    @property
    def delays(self) -> dict[EdgeType, float]:
        """The `delay` of each edge set that has times."""
        return {edge_type: edge_set.delay for edge_type, edge_set in self.edge_sets.items() if edge_set.timed}

    def edges_into(self, node_type: NodeType) -> list[EdgeSet]:
        """Returns the edge sets along which nodes of one type get messages."""
        return [edge_set for edge_set in self.edge_sets.values() if edge_set.dst.type == node_type]

    def edges_from(
        self, edge_set: EdgeSet, nodes: np.ndarray, before: float | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Reads the sources and destinations of all edges that leave some sorted nodes, perhaps `before` a time."""
        if edge_set.reverse:
            found = self.edge_sets[edge_set.reverse].into(nodes)
        else:
            batches = (edges for shard in edge_set.shards for edges in edge_set.read(shard))
            found = Edges.joined([edge_set.empty(), *(edges.where(np.isin(edges.src, nodes)) for edges in batches)])
        if before is not None and edge_set.timed:
            found = found.where(found.edata[TIME] < visible_before(before, edge_set.delay))
        return (found.dst, found.src) if edge_set.reverse else (found.src, found.dst)

    def in_degrees(self, node_type: NodeType, shard: int) -> np.ndarray:
        """Counts the edges, of all splits and of the relations without times, that lead to each node of one shard."""
        span = self.node_sets[node_type].span(shard)
        batches = (each.read(shard) for each in self.edges_into(node_type) if not each.timed)
        counts = (np.bincount(edges.dst - span.start, minlength=len(span)) for edges in itertools.chain(*batches))
        return sum(counts, np.zeros(len(span), np.int64))

    def predicted(self, name: str | None, touching: NodeType | None = None) -> EdgeSet:
        """Returns the edges that --relation names, from source to destination, among those `touching` any given type.

        Without a name it takes the only relation, or the only one whose edges the user has split.
        """
        relations = {key: each for key, each in self.manifest.relations.items() if touching in (None, *each.ends)}
        where = f"the type {touching} of {self.folder}" if touching else self.folder
        if name is None:
            likely = [key for key, each in relations.items() if each.tables.edge_split_column] or list(relations)
            if len(likely) > 1:
                raise InputError(f"{where} has several relations: {listed(likely)}. Choose one with --relation.")
            (name,) = likely
        return self.edge_sets[relations[known_name(name, list(relations), "--relation", where)].edge_types(name)[0]]

    def labelled(self, target_type: NodeType | None = None) -> NodeSet | None:
        """Returns the node set that --target-type names, or else the one that has labels, if there is one."""
        if name := target_type or self.manifest.target_type:
            return self.node_sets[known_name(name, list(self.node_sets), "--target-type", self.folder)]
        found = [name for name, node_set in self.node_sets.items() if node_set.label_type]
        if len(found) > 1:
            raise InputError(f"Several types of {self.folder} have labels: {listed(found)}. Give --target-type.")
        return self.node_sets[found[0]] if found else None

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
