"""The edge tasks that turn the user's ids into node numbers.

A task holds the keys of at most two *groups* of shards. A graph of one group, up to eight million nodes, is read
straight from the user's files. A larger one first has its edges scattered by the groups of their two ends.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.build.runs import RunWriter
from partitioning.build.shuffle import BUCKET, Slice, Spill, collect, scatter
from partitioning.graph import shard_file
from partitioning.keys import KeyIndex, keys_of, shard_of
from partitioning.storage import Folder
from partitioning.tables.columns import EdgeColumns
from partitioning.tables.parquet import reading_parquet
from partitioning.tables.pieces import Piece
from partitioning.tables.values import read_ids, read_weights

NODES_PER_GROUP = 1 << 23
_BATCH_ROWS = 1 << 16  # small enough that NumPy's passes over a batch stay in the CPU's cache


class KeyedEdges(NamedTuple):
    src: np.ndarray
    dst: np.ndarray
    weight: np.ndarray | None


@dataclass(frozen=True)
class Numbering:
    """Where the tasks find which key is which node."""

    scratch: Folder
    offsets: np.ndarray  # of the shards
    shards_per_group: int

    @classmethod
    def of(cls, scratch: Folder, offsets: np.ndarray) -> "Numbering":
        return cls(scratch, offsets, max(1, NODES_PER_GROUP * (len(offsets) - 1) // int(offsets[-1])))

    @property
    def groups(self) -> int:
        return -(-(len(self.offsets) - 1) // self.shards_per_group)

    def group_of(self, keys: np.ndarray) -> np.ndarray:
        return shard_of(keys, len(self.offsets) - 1) // self.shards_per_group

    def index(self, group: int) -> tuple[KeyIndex, int]:
        """A group's keys, and its first node."""
        keys = np.frombuffer(self.scratch.read(f"keys-{group}"), np.uint64)
        return KeyIndex(keys), int(self.offsets[group * self.shards_per_group])


def write_keys(_name: str, numbering: Numbering, out: Folder, group: int) -> None:
    keys = []
    for shard in range(len(numbering.offsets) - 1)[group * numbering.shards_per_group :][: numbering.shards_per_group]:
        with reading_parquet(out.url_of(shard_file("nodes", shard)), "Run the same command again.") as file:
            keys.append(file.read(["key"])["key"].to_numpy())
    numbering.scratch.write(f"keys-{group}", *keys)


def _read(pieces: list[Piece], columns: EdgeColumns) -> Iterator[KeyedEdges]:
    for piece in pieces:
        for batch in piece.batches(columns.names, _BATCH_ROWS) if piece.rows else ():
            weight = read_weights(batch, columns.weight) if columns.weight else None
            yield KeyedEdges(keys_of(read_ids(batch, columns.src)), keys_of(read_ids(batch, columns.dst)), weight)


def number_pieces(
    name: str, numbering: Numbering, pieces: list[Piece], columns: EdgeColumns, directed: bool
) -> dict[str, Any]:
    return _number(name, numbering, _read(pieces, columns), (0, 0), directed)


def scatter_edges(name: str, numbering: Numbering, pieces: list[Piece], columns: EdgeColumns) -> list[Spill]:
    def tables() -> Iterator[pa.Table]:
        for edges in _read(pieces, columns):
            bucket = numbering.group_of(edges.src) * numbering.groups + numbering.group_of(edges.dst)
            yield pa.table(
                {key: value for key, value in edges._asdict().items() if value is not None} | {BUCKET: bucket}
            )

    return scatter(numbering.scratch, name, tables())


def number_bucket(name: str, numbering: Numbering, bucket: int, slices: list[Slice], directed: bool) -> dict[str, Any]:
    def batches() -> Iterator[KeyedEdges]:
        for table in collect(numbering.scratch, slices):
            for batch in table.to_batches(_BATCH_ROWS):
                weight = batch["weight"].to_numpy() if "weight" in batch.schema.names else None
                yield KeyedEdges(batch["src"].to_numpy(), batch["dst"].to_numpy(), weight)

    return _number(name, numbering, batches(), divmod(bucket, numbering.groups), directed)


def _number(
    name: str, numbering: Numbering, batches: Iterable[KeyedEdges], groups: tuple[int, int], directed: bool
) -> dict[str, Any]:
    """Writes sorted runs of the edges that are kept, and counts the others."""
    indexes = {group: numbering.index(group) for group in set(groups)}
    (src_index, first_src), (dst_index, first_dst) = (indexes[group] for group in groups)
    writer = RunWriter(numbering.scratch, name, numbering.offsets, mirrored=not directed)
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
        src += first_src
        dst += first_dst
        writer.add(dst, src, weight)
    return {"runs": writer.finish(), "dangling": dangling, "self_loop": self_loops, "unknown_key": unknown}


def locate(pieces: list[Piece], columns: EdgeColumns, key: int) -> str | None:
    """Names an id that has `key`, and its file, for a message."""
    for piece in pieces:
        for batch in piece.batches([columns.src, columns.dst], _BATCH_ROWS):
            for name in batch.columns:
                ids = read_ids(batch, name)
                if len(rows := np.flatnonzero(keys_of(ids) == np.uint64(key))):
                    return f"{ids[rows[0]].as_py()!r} in column '{name}' of {batch.url}"
    return None
