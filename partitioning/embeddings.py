"""Reads and writes a folder of embeddings. docs/formats.md describes the files."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.inventory import ROTATION, Inventory
from partitioning.manifest import read_manifest
from partitioning.storage import Folder

_VALUES_AT_ONCE = 1 << 22


def part_file(shard: int) -> str:
    return f"part-{shard:05}.parquet"


def write_part(folder: Folder, name: str, table: pa.Table) -> None:
    width = sum(getattr(kind, "list_size", 1) for kind in table.schema.types)
    with folder.writing(name) as path:
        # Floats like these neither compress nor repeat, and their statistics help no reader.
        pq.write_table(
            table,
            path,
            row_group_size=max(_VALUES_AT_ONCE // width, 1),
            compression="none",
            use_dictionary=["prediction", "change"],
            write_statistics=["id", "prediction", "score"],
            write_page_checksum=True,
        )


def write_rotation(folder: Folder, rotation: np.ndarray) -> None:
    np.save(buffer := io.BytesIO(), rotation)
    folder.write(ROTATION, buffer.getvalue())


def as_lists(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])


def as_rows(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    lists = lists.combine_chunks() if isinstance(lists, pa.ChunkedArray) else lists
    rows: np.ndarray = lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lists), lists.type.list_size)
    return rows


@dataclass(frozen=True)
class Embeddings:
    folder: Folder
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Folder) -> "Embeddings":
        return cls(folder, read_manifest(folder, "embeddings"))

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory.of(self.folder, "embeddings", self.manifest)

    def rotation(self) -> np.ndarray | None:
        """The matrix that the model's own vectors were multiplied by, on the right."""
        if not self.manifest["rotated"]:
            return None
        rotation: np.ndarray = np.load(io.BytesIO(self.inventory.read(ROTATION)), allow_pickle=False)
        return rotation

    def read(self, name: str, columns: list[str] | None = None) -> pa.Table:
        with self.inventory.parquet(name, whole=columns != ["id"]) as file:
            return file.read(columns, use_threads=False)

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        for name in self.manifest["files"]:
            with self.inventory.parquet(name, whole=True) as file:
                yield from file.iter_batches(max(_VALUES_AT_ONCE // self.manifest["dim"], 1), columns=columns)
