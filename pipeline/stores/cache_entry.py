"""The files of one cache entry: a raw file for each array, and an index of their types, shapes and checksums.

The index is written last, so an entry without one is unfinished.
"""

import json
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partitioning.io import fingerprint
from partitioning.io.private import private_opener
from partitioning.io.storage import checksum_of
from partitioning.io.tasks import read_ahead
from pipeline.stores.mapped_arrays import as_tensor, releasable, release

Chunks = Iterable[dict[str, np.ndarray]]
"""The rows of some named arrays, a few at a time. A chunk need not have rows of every array."""

INDEX_FILE = "index.json"
_CHECKSUM_BLOCK_BYTES = 1 << 22


def write_entry(entry: Path, chunks: Chunks) -> None:
    """Writes the arrays, and then their index, into the empty folder `entry`."""
    index: dict[str, dict[str, Any]] = {}
    for chunk in chunks:
        for name, rows in chunk.items():
            # Not the mode "ab": if the file has been deleted, that would create it again without its first rows.
            mode = "r+b" if name in index else "wb"
            description = index.setdefault(name, {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]]})
            description["shape"][0] += len(rows)
            with open(entry / name, mode, opener=private_opener) as file:
                file.seek(0, os.SEEK_END)
                file.write(np.ascontiguousarray(rows).data)
    for name, description in index.items():
        description["sum"] = _checksum(_map_array(entry / name, description))
    with open(entry / INDEX_FILE, "w", opener=private_opener) as index_file:
        index_file.write(json.dumps({"arrays": index, "checksum": fingerprint(index)}))


def open_entry(entry: Path, verify: bool) -> dict[str, Tensor]:
    """Maps an entry's arrays, and marks it as recently used. With `verify`, a changed array raises ValueError."""
    index = json.loads((entry / INDEX_FILE).read_text())
    descriptions = index["arrays"]
    if index["checksum"] != fingerprint(descriptions):
        raise ValueError("the index has changed")
    arrays = {name: _map_array(entry / name, description) for name, description in descriptions.items()}
    # The kernels do not check bounds, so damaged indices must not reach them.
    if verify and any(_checksum(array) != descriptions[name]["sum"] for name, array in arrays.items()):
        raise ValueError("an array has changed")
    os.utime(entry)
    return {name: as_tensor(array) for name, array in arrays.items()}


def _map_array(path: Path, description: dict[str, Any]) -> np.ndarray:
    if 0 in description["shape"]:  # an empty file cannot be mapped
        return np.empty(description["shape"], description["dtype"])
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return releasable(mapping).view(description["dtype"]).reshape(description["shape"])


def _checksum(array: np.ndarray) -> int:
    """Returns the sum of a mapped array's words. Threads each sum a block, and only those blocks are in memory."""
    data = array.reshape(-1).view(np.uint8)
    block_starts = range(0, len(data), _CHECKSUM_BLOCK_BYTES)

    def block_at(start: int) -> np.ndarray:
        return data[start : start + _CHECKSUM_BLOCK_BYTES]

    def sum_block(start: int) -> int:
        return int(checksum_of([block_at(start).data])["sum"])

    total = 0
    for start, block_sum in zip(
        block_starts, read_ahead(sum_block, block_starts, torch.get_num_threads()), strict=True
    ):
        total += block_sum
        release(as_tensor(block_at(start)))
    return total % 2**64
