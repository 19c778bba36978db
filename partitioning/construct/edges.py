"""The edge tasks that turn the user's ids into node numbers.

A task holds the id hashes of at most two *groups* of shards. A graph of one group, up to eight million nodes, is read
straight from the user's files. A larger one first has its edges shuffled by the groups of their two ends.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.construct.attributes import attribute_dtype, read_attributes
from partitioning.construct.dropped import DroppedEdges
from partitioning.construct.runs import RunWriter
from partitioning.construct.shuffle import BUCKET, ShuffleBlock, ShuffleFile, collect, scatter
from partitioning.formats.graph import ID_HASH, fewer_if_wide
from partitioning.formats.id_hashes import HashIndex, shard_of
from partitioning.formats.layout import shard_file
from partitioning.formats.types import RelationSchema
from partitioning.io import Folder
from partitioning.io.storage import reading_parquet
from partitioning.tables.columns import EdgeColumns
from partitioning.tables.fragments import Fragment, read_batches
from partitioning.tables.values import hash_ends

NODES_PER_GROUP = 1 << 23
_BATCH_ROWS = 1 << 19  # with fewer, threads wait for the GIL, and the index has left the CPU's cache by each batch


class HashedEdges(NamedTuple):
    """Edges whose ends are still the hashes of the user's ids."""

    src: np.ndarray
    dst: np.ndarray
    data: np.ndarray | None  # their attributes, as a structured array


class Renumbering(NamedTuple):
    """New numbers of the nodes, in a file for each group of the `NodeIndex`, and the offsets of their new shards."""

    scratch: Folder
    offsets: np.ndarray

    @staticmethod
    def file(group: int) -> str:
        return f"numbers-{group}"


@dataclass(frozen=True)
class NodeIndex:
    """Maps the id hashes of one type to node numbers, through a file of sorted hashes for each group of shards."""

    scratch: Folder
    offsets: np.ndarray  # of the shards
    shards_per_group: int
    moved: Renumbering | None = None  # if the nodes have since been moved to other shards

    @classmethod
    def of(cls, scratch: Folder, offsets: np.ndarray) -> "NodeIndex":
        return cls(scratch, offsets, max(1, NODES_PER_GROUP * (len(offsets) - 1) // int(offsets[-1])))

    @property
    def groups(self) -> int:
        return -(-(len(self.offsets) - 1) // self.shards_per_group)

    def group_of(self, hashes: np.ndarray) -> np.ndarray:
        return shard_of(hashes, len(self.offsets) - 1) // self.shards_per_group

    @property
    def final_offsets(self) -> np.ndarray:
        """The offsets of the shards that `numbering` is for."""
        return (self.moved or self).offsets

    def first_node(self, group: int) -> int:
        return int(self.offsets[group * self.shards_per_group])

    def id_hashes(self, group: int) -> np.ndarray:
        return np.frombuffer(self.scratch.read(f"keys-{group}"), np.uint64)

    def numbering(self, group: int) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from positions among a group's id hashes to node numbers. It may overwrite those."""
        if self.moved:
            return np.frombuffer(self.moved.scratch.read(self.moved.file(group)), np.int32).take
        return lambda positions: np.add(positions, self.first_node(group), out=positions)


def write_id_hashes(_name: str, node_index: NodeIndex, out: Folder, table: str, group: int) -> None:
    """The task that writes one group's file of the `NodeIndex`, from the node shards in `table`."""
    first_shard = group * node_index.shards_per_group
    end_shard = min(first_shard + node_index.shards_per_group, len(node_index.offsets) - 1)
    hashes = []
    for shard in range(first_shard, end_shard):
        with reading_parquet(out.url_of(shard_file(table, shard)), "Run the same command again.") as file:
            hashes.append(file.read([ID_HASH])[ID_HASH].to_numpy())
    node_index.scratch.write(f"keys-{group}", *hashes)


@dataclass(frozen=True)
class Numbering:
    """What the tasks of one relation need: the indexes of its two ends' types, and where its runs go."""

    scratch: Folder
    src: NodeIndex
    dst: NodeIndex
    relation: RelationSchema
    columns: EdgeColumns

    @property
    def buckets(self) -> int:
        return self.src.groups * self.dst.groups


def read_edges(fragments: list[Fragment], relation: RelationSchema, columns: EdgeColumns) -> Iterator[HashedEdges]:
    """Streams part of an edge table."""
    dtype = attribute_dtype(relation)
    for batch in read_batches(fragments, columns.names, fewer_if_wide(_BATCH_ROWS, dtype)):
        src = hash_ends(batch, columns.src)
        dst = hash_ends(batch, columns.dst)
        yield HashedEdges(src, dst, read_attributes(batch, columns, dtype, src + dst) if dtype.names else None)


def number_fragments(name: str, numbering: Numbering, fragments: list[Fragment]) -> dict[str, Any]:
    """The task that numbers edges straight from the user's files, where each end's type is one group."""
    return _number(name, numbering, read_edges(fragments, numbering.relation, numbering.columns), (0, 0))


def scatter_edges(name: str, numbering: Numbering, fragments: list[Fragment]) -> list[ShuffleFile]:
    """The task that shuffles edges into a bucket for each pair of groups."""

    def tables() -> Iterator[pa.Table]:
        for src, dst, data in read_edges(fragments, numbering.relation, numbering.columns):
            bucket = numbering.src.group_of(src) * numbering.dst.groups + numbering.dst.group_of(dst)
            packed = {} if data is None else {"data": _as_bytes(data)}
            yield pa.table({"src": src, "dst": dst, BUCKET: bucket} | packed)

    return scatter(numbering.scratch, name, tables(), numbering.buckets)


def _as_bytes(data: np.ndarray) -> pa.Array:
    return pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(data.itemsize), len(data), [None, pa.py_buffer(data.tobytes())]
    )


def number_bucket(
    name: str, numbering: Numbering, scratch: Folder, bucket: int, blocks: list[ShuffleBlock]
) -> dict[str, Any]:
    """The task that numbers some of the edges between one pair of groups, which lie in `scratch`."""
    dtype = attribute_dtype(numbering.relation)

    def batches() -> Iterator[HashedEdges]:
        for table in collect(scratch, blocks):
            for batch in table.to_batches(_BATCH_ROWS):
                data = None
                if dtype.names:
                    data = np.frombuffer(
                        batch["data"].buffers()[1], dtype, len(batch), batch["data"].offset * dtype.itemsize
                    )
                yield HashedEdges(batch["src"].to_numpy(), batch["dst"].to_numpy(), data)

    return _number(name, numbering, batches(), divmod(bucket, numbering.dst.groups))


def _number(name: str, numbering: Numbering, batches: Iterable[HashedEdges], groups: tuple[int, int]) -> dict[str, Any]:
    """Writes sorted runs of the edges that are kept, for each direction, and counts those that are dropped."""
    relation = numbering.relation
    src_group, dst_group = groups
    one_type = relation.ends[0] == relation.ends[1]
    src_index = dst_index = HashIndex(numbering.src.id_hashes(src_group))
    number_src = number_dst = numbering.src.numbering(src_group)
    if not one_type or src_group != dst_group:
        dst_index = HashIndex(numbering.dst.id_hashes(dst_group))
        number_dst = numbering.dst.numbering(dst_group)
    forward = RunWriter(numbering.scratch, name, numbering.dst.final_offsets, mirrored=relation.undirected)
    reverse = None
    if len(relation.edge_types(name)) > 1:
        reverse = RunWriter(numbering.scratch, f"{name}-reverse", numbering.src.final_offsets)
    dropped = DroppedEdges()
    for edges in batches:
        src = src_index.find(edges.src)
        dst = dst_index.find(edges.dst)
        data = edges.data
        keep = dropped.count((edges.src, edges.dst), (src, dst), data, one_type)
        if not keep.all():
            src = src[keep]
            dst = dst[keep]
            data = None if data is None else data[keep]
        src = number_src(src)
        dst = number_dst(dst)
        forward.add(dst, src, data)
        if reverse:
            reverse.add(src, dst, data)
    runs = [writer.finish() for writer in (forward, reverse) if writer]
    return {"runs": runs, **asdict(dropped)}
