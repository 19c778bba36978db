"""Reads and writes a folder of embeddings. docs/formats.md describes the files."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.formats.inventory import ROTATION, Inventory
from partitioning.formats.manifest import EmbeddingsManifest
from partitioning.io import Folder

_VALUES_AT_ONCE = 1 << 22


def part_file(shard: int) -> str:
    """Returns the name of the file that holds the embeddings of one shard of the graph."""
    return f"part-{shard:05}.parquet"


def write_part(folder: Folder, name: str, table: pa.Table) -> None:
    """Writes one Parquet file of embeddings, or of a change feed."""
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
    """Turns a matrix into an Arrow column of fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])


def as_rows(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Turns an Arrow column of fixed-size lists into a matrix."""
    lists = lists.combine_chunks() if isinstance(lists, pa.ChunkedArray) else lists
    rows: np.ndarray = lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lists), lists.type.list_size)
    return rows


@dataclass(frozen=True)
class Embeddings:
    """A finished folder of embeddings. Whatever is read from it is checked against its manifest."""

    folder: Folder
    manifest: EmbeddingsManifest

    @property
    def inventory(self) -> Inventory:
        return self.manifest.inventory(self.folder)

    def rotation(self) -> np.ndarray | None:
        """Returns the matrix by which the model's own vectors were multiplied on the right, if there is one."""
        if not self.manifest.rotated:
            return None
        rotation: np.ndarray = np.load(io.BytesIO(self.inventory.read(ROTATION)), allow_pickle=False)
        return rotation

    def read(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Reads some columns, or all, of one file."""
        with self.inventory.parquet(name, whole=columns != ["id"]) as file:
            return file.read(columns, use_threads=False)

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Streams some columns of all files."""
        for name in self.manifest.files:
            with self.inventory.parquet(name, whole=True) as file:
                yield from file.iter_batches(max(_VALUES_AT_ONCE // self.manifest.dim, 1), columns=columns)
