"""The embeddings that a search may return, decoded once on each machine into the cache."""

import hashlib

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.embeddings import as_rows
from partitioning.formats.id_hashes import HashIndex, hash_ids
from partitioning.io import track
from pipeline.search.spec import SearchSpec
from pipeline.stores import Cache
from pipeline.stores.cache import Chunks


class StoredCatalogue:
    """The candidates that are in stock, as rows numbered file after file.

    Attributes:
        vectors: [rows, dim].
        nodes: [rows], each row's node in the graph, or -1. They are matched by id, so the embeddings may be those of
            another night.
    """

    def __init__(self, spec: SearchSpec, cache: Cache) -> None:
        candidates = spec.candidates
        node_set = spec.graph.predicted(spec.relation).dst if spec.graph else None

        def build() -> Chunks:
            for name in track(candidates.files, "load candidates", len(candidates.files)):
                table = candidates.read(name, ["id", "embedding"])
                hashes = hash_ids(table["id"].combine_chunks())
                rows = np.arange(len(table)) if spec.stock is None else np.flatnonzero(np.isin(hashes, spec.stock))
                yield {
                    "vectors": as_rows(table["embedding"])[rows],
                    "nodes": node_set.find(hashes[rows]) if node_set else np.full(len(rows), -1),
                    "hashes": hashes[rows].view(np.int64),
                    "rows_in_file": rows,
                    "counts": np.array([len(rows)]),
                }

        digests = [candidates.inventory.digest(name) for name in candidates.files]
        graph_key = [node_set.type, node_set.fingerprint] if node_set else None
        stock_key = None if spec.stock is None else hashlib.sha256(spec.stock.tobytes()).hexdigest()
        size = 4 * candidates.num_nodes * (candidates.manifest.dim + 6)
        arrays = cache.get(["catalogue", digests, graph_key, stock_key], size, build)
        self.vectors = arrays["vectors"]
        self.nodes = arrays["nodes"]
        self._embeddings = candidates
        self._rows_in_file = arrays["rows_in_file"].numpy()
        self._file_starts = np.append(0, arrays["counts"].cumsum(0))
        self._index = None
        if spec.sources.node_type == candidates.node_type:
            self._index = HashIndex(arrays["hashes"].numpy().view(np.uint64))

    def own_rows(self, id_hashes: np.ndarray) -> Tensor:
        """Returns the row of each source that is a candidate too, or -1."""
        if self._index is None:
            return torch.full((len(id_hashes),), -1)
        return torch.from_numpy(self._index.find(id_hashes))

    def ids(self, rows: np.ndarray) -> pa.ChunkedArray:
        """Returns the ids of any rows. It holds all ids of only one file at a time."""
        distinct_rows, inverse = np.unique(rows, return_inverse=True)
        rows_by_file = np.split(distinct_rows, np.searchsorted(distinct_rows, self._file_starts[1:-1]))
        tables = [
            self._embeddings.read(name, ["id"]).take(self._rows_in_file[file_rows])
            for name, file_rows in zip(self._embeddings.files, rows_by_file, strict=True)
        ]
        return pa.concat_tables(tables)["id"].take(inverse)
