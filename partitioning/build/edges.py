"""The edge tasks that turn the user's ids into node numbers.

A task holds the id hashes of at most two *groups* of shards. A graph of one group, up to eight million nodes, is read
straight from the user's files. A larger one first has its edges shuffled by the groups of their two ends.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.build.runs import RunWriter
from partitioning.build.shuffle import BUCKET, ShuffleBlock, ShuffleFile, collect, scatter
from partitioning.formats.graph import ID_HASH, shard_file
from partitioning.formats.id_hashes import HashIndex, hash_ids, shard_of
from partitioning.io import Folder
from partitioning.io.storage import reading_parquet
from partitioning.tables.columns import EdgeColumns
from partitioning.tables.fragments import Fragment, read_batches
from partitioning.tables.values import read_ids, read_weights

NODES_PER_GROUP = 1 << 23
_BATCH_ROWS = 1 << 16  # small enough that NumPy's passes over a batch stay in the CPU's cache


class HashedEdges(NamedTuple):
    """Edges whose ends are still the hashes of the user's ids."""

    src: np.ndarray
    dst: np.ndarray
    weight: np.ndarray | None


class Renumbering(NamedTuple):
    """New numbers of the nodes, in a file for each group of the `NodeIndex`, and the offsets of their new shards."""

    scratch: Folder
    offsets: np.ndarray

    @staticmethod
    def file(group: int) -> str:
        return f"numbers-{group}"


@dataclass(frozen=True)
class NodeIndex:
    """Maps id hashes to node numbers, through a file of sorted hashes for each group of shards."""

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

    def first_node(self, group: int) -> int:
        return int(self.offsets[group * self.shards_per_group])

    def id_hashes(self, group: int) -> np.ndarray:
        return np.frombuffer(self.scratch.read(f"keys-{group}"), np.uint64)

    def numbering(self, group: int) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from positions among a group's id hashes to node numbers. It may overwrite those."""
        if self.moved:
            return np.frombuffer(self.moved.scratch.read(self.moved.file(group)), np.int32).take
        return lambda positions: np.add(positions, self.first_node(group), out=positions)


def write_id_hashes(_name: str, node_index: NodeIndex, out: Folder, group: int) -> None:
    """The task that writes one group's file of the `NodeIndex`."""
    hashes = []
    for shard in range(len(node_index.offsets) - 1)[group * node_index.shards_per_group :][
        : node_index.shards_per_group
    ]:
        with reading_parquet(out.url_of(shard_file("nodes", shard)), "Run the same command again.") as file:
            hashes.append(file.read([ID_HASH])[ID_HASH].to_numpy())
    node_index.scratch.write(f"keys-{group}", *hashes)


def _read(fragments: list[Fragment], columns: EdgeColumns) -> Iterator[HashedEdges]:
    for batch in read_batches(fragments, columns.names, _BATCH_ROWS):
        weight = read_weights(batch, columns.weight) if columns.weight else None
        yield HashedEdges(hash_ids(read_ids(batch, columns.src)), hash_ids(read_ids(batch, columns.dst)), weight)


def number_fragments(
    name: str, node_index: NodeIndex, fragments: list[Fragment], columns: EdgeColumns, directed: bool
) -> dict[str, Any]:
    """The task that numbers edges straight from the user's files, in a graph of one group."""
    return _number(name, node_index, _read(fragments, columns), (0, 0), directed)


def scatter_edges(
    name: str, node_index: NodeIndex, fragments: list[Fragment], columns: EdgeColumns
) -> list[ShuffleFile]:
    """The task that shuffles edges into a bucket for each pair of groups."""

    def tables() -> Iterator[pa.Table]:
        for edges in _read(fragments, columns):
            bucket = node_index.group_of(edges.src) * node_index.groups + node_index.group_of(edges.dst)
            yield pa.table(
                {name: value for name, value in edges._asdict().items() if value is not None} | {BUCKET: bucket}
            )

    return scatter(node_index.scratch, name, tables(), node_index.groups**2)


def number_bucket(
    name: str, node_index: NodeIndex, bucket: int, blocks: list[ShuffleBlock], directed: bool
) -> dict[str, Any]:
    """The task that numbers some of the edges between one pair of groups."""

    def batches() -> Iterator[HashedEdges]:
        for table in collect(node_index.scratch, blocks):
            for batch in table.to_batches(_BATCH_ROWS):
                weight = batch["weight"].to_numpy() if "weight" in batch.schema.names else None
                yield HashedEdges(batch["src"].to_numpy(), batch["dst"].to_numpy(), weight)

    return _number(name, node_index, batches(), divmod(bucket, node_index.groups), directed)


def _number(
    name: str, node_index: NodeIndex, batches: Iterable[HashedEdges], groups: tuple[int, int], directed: bool
) -> dict[str, Any]:
    """Writes sorted runs of the edges that are kept, and counts the dangling ones and the self-loops."""
    indexes = {group: (HashIndex(node_index.id_hashes(group)), node_index.numbering(group)) for group in set(groups)}
    (src_index, number_src), (dst_index, number_dst) = (indexes[group] for group in groups)
    graph = node_index.moved or node_index
    writer = RunWriter(graph.scratch, name, graph.offsets, mirrored=not directed)
    dangling = self_loops = 0
    unknown = None
    for edges in batches:
        src, dst = src_index.find(edges.src), dst_index.find(edges.dst)
        known = (src | dst) >= 0
        keep = known & (edges.src != edges.dst)
        weight = edges.weight
        if not keep.all():
            dangling += int((~known).sum())
            self_loops += int(known.sum() - keep.sum())
            if unknown is None and not known.all():
                row = np.argmin(known)
                unknown = int(edges.src[row] if src[row] < 0 else edges.dst[row])
            src, dst, weight = src[keep], dst[keep], None if weight is None else weight[keep]
        writer.add(number_dst(dst), number_src(src), weight)
    return {"runs": writer.finish(), "dangling": dangling, "self_loop": self_loops, "unknown_key": unknown}


def locate(fragments: list[Fragment], columns: EdgeColumns, id_hash: int) -> str | None:
    """Finds an id that has `id_hash`, and describes where it stands, for an error message."""
    for fragment in fragments:
        for batch in fragment.batches([columns.src, columns.dst], _BATCH_ROWS):
            for name in batch.columns:
                ids = read_ids(batch, name)
                if len(rows := np.flatnonzero(hash_ids(ids) == np.uint64(id_hash))):
                    return f"{ids[rows[0]].as_py()!r} in column '{name}' of {fragment.file.url}"
    return None
