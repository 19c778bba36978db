"""The vectors that a --text-model has made of some texts. A night keeps them, so that the next encodes only new texts.

A file has the columns `hash`, of a text, and `vector`, in float16. The texts are in the order in which the tables first
have them, so a reader of those tables needs few files at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.formats.graph import pack_rows, unpack_rows
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.inventory import Inventory
from partitioning.formats.layout import text_vectors_prefix
from partitioning.formats.types import TextModel
from partitioning.io import Folder

_FILES_IN_MEMORY = 16


def write_text_vectors(out: Folder, name: str, texts: pa.Array, vectors: np.ndarray) -> None:
    table = pa.table({"hash": hash_ids(texts), "vector": pack_rows(vectors, "<f2")})
    with out.writing(name) as path:
        pq.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)


@dataclass(frozen=True)
class TextVectors:
    """Looks texts up in those files of an `inventory` that are of one revision of a `model`."""

    inventory: Inventory
    model: TextModel

    def __call__(self, texts: pa.Array) -> np.ndarray:
        """Returns [texts, width] in float16, with a row of NaN for a text that no file has."""
        vectors = np.full((len(texts), self.model.width), np.nan, np.float16)
        wanted = hash_ids(texts)
        hashes, places, starts = self._index
        first = np.searchsorted(hashes, wanted)
        found = np.flatnonzero(first < np.searchsorted(hashes, wanted, "right"))
        rows = places[first[found]]
        files = np.searchsorted(starts, rows, "right") - 1
        for file in np.unique(files):
            is_here = files == file
            vectors[found[is_here]] = self._read(self._names[file])[rows[is_here] - starts[file]]
        return vectors

    @functools.cached_property
    def _names(self) -> list[str]:
        return sorted(name for name in self.inventory.files if name.startswith(text_vectors_prefix(self.model)))

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sorted hashes, the place of each among all files' rows, and the place at which each file starts."""
        by_file = [np.empty(0, np.uint64)]
        for name in self._names:
            with self.inventory.parquet(name, whole=False) as file:
                by_file.append(file.read(["hash"], use_threads=False)[0].to_numpy())
        hashes = np.concatenate(by_file)
        places = np.argsort(hashes, kind="stable")
        return hashes[places], places, np.cumsum([len(of_file) for of_file in by_file])

    @functools.cached_property
    def _read(self) -> Callable[[str], np.ndarray]:
        inventory = self.inventory

        @functools.lru_cache(_FILES_IN_MEMORY)
        def read(name: str) -> np.ndarray:
            with inventory.parquet(name, whole=True) as file:
                return unpack_rows(file.read(["vector"], use_threads=False)[0], "<f2")

        return read
