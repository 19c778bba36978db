"""Two nights, a shard at a time. Hash shards are ranges of keys, so a task needs only the files that meet its own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from partitioning.embeddings import Embeddings, as_rows, part_file
from partitioning.graph import unpack_rows
from partitioning.keys import KeyIndex, keys_of, shard_of

STATE = "_state"


@dataclass(frozen=True)
class Vectors:
    """In key order."""

    keys: np.ndarray
    ids: pa.Array
    rows: np.ndarray

    def places_of(self, other: "Vectors") -> np.ndarray:
        """Where each of `other`'s nodes is among these, or -1."""
        return KeyIndex(self.keys).find(other.keys)


def read_vectors(night: Embeddings, shard: int, shards: int) -> Vectors:
    """The night's nodes that would be in `shard` of `shards`."""
    return _read(night, shard, shards, "", as_rows)


def read_state(night: Embeddings, shard: int, shards: int) -> Vectors:
    """The same nodes, each with the vector that it had when it was last in the feed."""
    return _read(night, shard, shards, f"{STATE}/", unpack_rows)


def _read(
    night: Embeddings, shard: int, shards: int, folder: str, unpack: Callable[[pa.ChunkedArray], np.ndarray]
) -> Vectors:
    stored, pieces = night.manifest["shards"], []
    ends = np.array([-(-(at << 32) // shards) for at in (shard, shard + 1)]) - [0, 1]  # top halves of keys
    first, last = shard_of(ends.astype(np.uint64) << np.uint64(32), stored)
    for name in sorted({part_file(number) for number in range(first, last + 1)} & set(night.manifest["files"])):
        table = night.read(folder + name, ["id", "embedding"])
        ids, rows = table["id"].combine_chunks(), unpack(table["embedding"])
        keys = keys_of(ids)
        inside = shard_of(keys, shards) == shard
        pieces.append((keys, ids, rows) if inside.all() else (keys[inside], ids.filter(inside), rows[inside]))
    if len(pieces) == 1:
        return Vectors(*pieces[0])
    if not pieces:
        return Vectors(np.empty(0, np.uint64), pa.nulls(0), np.empty((0, night.manifest["dim"]), np.float32))
    all_keys, all_ids, all_rows = zip(*pieces, strict=True)
    return Vectors(np.concatenate(all_keys), pa.concat_arrays(all_ids), np.concatenate(all_rows))
