"""Reads and writes a folder of embeddings. docs/formats.md describes the files."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.formats.inventory import Inventory
from partitioning.formats.layout import Layout
from partitioning.formats.manifest import EmbeddingsManifest
from partitioning.formats.types import NODE_TYPE, NodeType, choose_type
from partitioning.io import Folder

_VALUES_AT_ONCE = 1 << 22


def part_file(shard: int, node_type: NodeType | None = None) -> str:
    """Returns the name of the file that holds the embeddings of one shard. Give `node_type` for a typed graph."""
    return Layout(typed=bool(node_type)).embeddings_file(node_type or NODE_TYPE, shard)


def write_part(folder: Folder, name: str, table: pa.Table) -> None:
    """Writes one Parquet file of embeddings, of a change feed or of recommendations."""
    width = sum(getattr(kind, "list_size", 1) for kind in table.schema.types)
    with folder.writing(name) as path:
        # Floats like these neither compress nor repeat, and their statistics help no reader.
        pq.write_table(
            table,
            path,
            row_group_size=max(_VALUES_AT_ONCE // width, 1),
            compression="none",
            use_dictionary=["prediction", "change", "split", "reason"],
            write_statistics=["id", "prediction", "score"],
            write_page_checksum=True,
        )


def write_rotation(folder: Folder, node_type: NodeType | None, rotation: np.ndarray) -> None:
    """Writes the matrix by which one type's vectors were multiplied. `node_type` is None if there are no types."""
    buffer = io.BytesIO()
    np.save(buffer, rotation)
    folder.write(Layout(typed=bool(node_type)).rotation_file(node_type or NODE_TYPE), buffer.getvalue())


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
    """A finished folder of embeddings. Whatever is read from it is checked against its manifest.

    Those of a typed graph are read one type at a time, through `of_type`.
    """

    folder: Folder
    manifest: EmbeddingsManifest
    node_type: NodeType | None = None  # the chosen one, if they have types

    @property
    def types(self) -> list[NodeType]:
        return list(self.manifest.types or [NODE_TYPE])

    def of_type(self, name: NodeType | None, flag: str = "--type") -> Self:
        """Returns the embeddings of one type, which need not be named if it is the only one."""
        name = choose_type(name, self.types, flag, self.folder)
        return replace(self, node_type=name if self.manifest.types else None)

    @property
    def files(self) -> list[str]:
        """The Parquet files of the chosen type, or of all if none is chosen."""
        prefix = self.manifest.layout.embeddings_prefix(self.node_type) if self.node_type else ""
        return [name for name in self.manifest.files if name.startswith(prefix)]

    def file(self, shard: int) -> str:
        """Returns the path of the chosen type's embeddings of one shard."""
        return self.manifest.layout.embeddings_file(self.node_type or NODE_TYPE, shard)

    @property
    def num_nodes(self) -> int:
        return self.manifest.types[self.node_type] if self.manifest.types and self.node_type else self.manifest.nodes

    @property
    def inventory(self) -> Inventory:
        return self.manifest.inventory(self.folder)

    def rotation(self) -> np.ndarray | None:
        """Returns the matrix by which the model's own vectors were multiplied on the right, if there is one."""
        if not self.manifest.rotated:
            return None
        data = self.inventory.read(self.manifest.layout.rotation_file(self.node_type or NODE_TYPE))
        rotation: np.ndarray = np.load(io.BytesIO(data), allow_pickle=False)
        return rotation

    def rotations(self) -> dict[NodeType, np.ndarray]:
        """Returns that matrix for each type that has one."""
        matrices = {name: self.of_type(name).rotation() for name in self.types}
        return {name: matrix for name, matrix in matrices.items() if matrix is not None}

    def read(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Reads some columns, or all, of one file."""
        with self.inventory.parquet(name, whole=columns != ["id"]) as file:
            return file.read(columns, use_threads=False)

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Streams some columns of all files."""
        for name in self.files:
            with self.inventory.parquet(name, whole=True) as file:
                yield from file.iter_batches(max(_VALUES_AT_ONCE // self.manifest.dim, 1), columns=columns)
