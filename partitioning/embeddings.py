"""The reader of a folder of embeddings. docs/formats.md describes the files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.manifest import read_manifest
from partitioning.storage import Folder
from partitioning.tables.parquet import reading_parquet

_VALUES_AT_ONCE = 1 << 21


def as_lists(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])


def as_rows(lists: pa.Array) -> np.ndarray:
    rows: np.ndarray = lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lists), lists.type.list_size)
    return rows


@dataclass(frozen=True)
class Embeddings:
    folder: Folder
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Folder) -> "Embeddings":
        return cls(folder, read_manifest(folder, "embeddings"))

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        for name in self.manifest["files"]:
            with reading_parquet(f"{self.folder}/{name}", "Run `sagepipe embed` again with --overwrite.") as file:
                yield from file.iter_batches(max(_VALUES_AT_ONCE // self.manifest["dim"], 1), columns=columns)
