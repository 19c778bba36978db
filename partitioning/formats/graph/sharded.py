"""Opens the files of a node set or an edge set, and checks them against the manifest."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow.parquet as pq

from partitioning.formats.inventory import Inventory
from partitioning.formats.layout import shard_file


@dataclass(frozen=True)
class ShardedTable:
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
        name = shard_file(self.table, shard)
        with self.inventory.parquet(name, whole) as file:
            if file.metadata.num_rows != self.shard_sizes[shard]:
                raise self.inventory.error(name, "is not the file that the manifest describes")
            yield file
