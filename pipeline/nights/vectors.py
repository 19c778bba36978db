"""Reads a night's vectors a shard at a time, so that two nights can be joined by id.

Shards are ranges of id hashes, so a task needs only the few files whose ranges meet its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from partitioning.formats.embeddings import Embeddings, as_rows, part_file
from partitioning.formats.graph import unpack_rows
from partitioning.formats.id_hashes import HashIndex, hash_ids, shard_of
from partitioning.formats.layout import STATE
from partitioning.formats.nights import Night


@dataclass(frozen=True)
class Vectors:
    """Some nodes' ids and vectors, sorted by id hash."""

    id_hashes: np.ndarray
    ids: pa.Array
    rows: np.ndarray

    def rows_of(self, other: "Vectors") -> np.ndarray:
        """Returns the row of each of `other`'s nodes among these, or -1."""
        return HashIndex(self.id_hashes).find(other.id_hashes)


def read_vectors(night: Embeddings, shard: int, shards: int) -> Vectors:
    """Returns the embeddings of the night's nodes that would be in `shard` of so many `shards`."""
    return _read(night, shard, shards, "", as_rows)


def read_state(night: Embeddings, shard: int, shards: int) -> Vectors:
    """Returns the same nodes, each with the vector that it had when the change feed last reported it."""
    return _read(night, shard, shards, f"{STATE}/", unpack_rows)


def files_of_shard(night: Embeddings, shard: int, shards: int) -> list[str]:
    """Returns the night's files that may have nodes of `shard`, of so many `shards`."""
    # Tonight's embeddings are not a `Night` yet, and have the shards of tonight's graph.
    stored_shards = night.shards if isinstance(night, Night) else shards
    names = {part_file(number, night.node_type) for number in _overlapping(shard, shards, stored_shards)}
    return sorted(names & set(night.files))


def _read(
    night: Embeddings, shard: int, shards: int, folder: str, unpack: Callable[[pa.ChunkedArray], np.ndarray]
) -> Vectors:
    pieces = []
    for name in files_of_shard(night, shard, shards):
        if folder and folder + name not in night.manifest.contents:  # a file without rows has no state
            continue
        table = night.read(folder + name, ["id", "embedding"])
        ids = table["id"].combine_chunks()
        rows = unpack(table["embedding"])
        id_hashes = hash_ids(ids)
        inside = shard_of(id_hashes, shards) == shard
        if inside.all():
            pieces.append(Vectors(id_hashes, ids, rows))
        else:
            pieces.append(Vectors(id_hashes[inside], ids.filter(inside), rows[inside]))
    if len(pieces) == 1:
        return pieces[0]
    if not pieces:
        return Vectors(np.empty(0, np.uint64), pa.nulls(0), np.empty((0, night.manifest.dim), np.float32))
    return Vectors(
        np.concatenate([piece.id_hashes for piece in pieces]),
        pa.concat_arrays([piece.ids for piece in pieces]),
        np.concatenate([piece.rows for piece in pieces]),
    )


def _overlapping(shard: int, shards: int, other_shards: int) -> range:
    """Returns which of `other_shards` hold some id hashes of one of `shards`. A hash's upper 32 bits decide that."""
    lowest = ((shard << 32) + shards - 1) // shards
    highest = (((shard + 1) << 32) + shards - 1) // shards - 1
    hashes = np.array([lowest, highest], np.uint64) << np.uint64(32)
    first, last = shard_of(hashes, other_shards)
    return range(first, last + 1)


def stage_name(name: str, embeddings: Embeddings) -> str:
    """Names a stage that runs once for each node type."""
    return f"{name} {embeddings.node_type}" if embeddings.node_type else name
