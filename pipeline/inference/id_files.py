"""A saved model's learned id vectors: a file for each shard that it was trained on, keyed by the hashes of the ids.

So they can be found again in any later graph, however that is partitioned. An id that no file has gets zeros.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.layout import id_vectors_file
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType
from partitioning.io import Digest, Folder, InputError, log
from pipeline.inference.scratch import Scratch
from pipeline.nn.id_table import IdTable
from pipeline.nn.model import Model
from pipeline.stores import HOST, Worker

IdFiles = dict[NodeType, dict[str, list[int]]]
"""For each type, its files with their lowest and highest id hash."""

ReadFile = Callable[[str], dict[str, Tensor]]
"""From a file's name to its `id_hashes`, which are sorted as a shard's are, and its `vectors`."""


def save_id_vectors(folder: Folder, model: Model, worker: Worker) -> tuple[IdFiles, dict[str, Digest]]:
    """Writes the worker's vectors. Returns the files of all workers, and their digests. A collective."""
    own_files: IdFiles = {node_type: {} for node_type in model.id_tables}
    with folder.recording() as digests:
        for node_type, table in model.id_tables.items():
            id_hashes = worker.read_column(worker.graph.node_sets[node_type], ID_HASH)
            for shard, rows in worker.shard_rows(node_type):
                vectors = table.vectors[rows].cpu()
                is_learnt = vectors.any(1)
                if not is_learnt.any():
                    continue
                name = id_vectors_file(node_type, shard)
                learnt_hashes = id_hashes[rows][is_learnt]
                folder.write(name, safetensors.torch.save({"id_hashes": learnt_hashes, "vectors": vectors[is_learnt]}))
                unsigned = learnt_hashes.numpy().view(np.uint64)
                own_files[node_type][name] = [int(unsigned.min()), int(unsigned.max())]
    files: IdFiles = {node_type: {} for node_type in model.id_tables}
    for worker_files, worker_digests in worker.group.all_gather_object((own_files, dict(digests))):
        digests |= worker_digests
        for node_type, of_type in worker_files.items():
            files[node_type] |= of_type
    return files, digests


class SavedIdVectors:
    """Finds the vectors of a few ids at a time. It keeps the files that it has read, for the next call."""

    def __init__(self, folder: Folder, manifest: ModelManifest) -> None:
        self._manifest = manifest
        self._read_file = functools.cache(functools.partial(_read_file, folder, manifest))

    def read_all(self) -> None:
        """Reads every file now, so that no later call needs the model's folder."""
        for files in self._manifest.id_files.values():
            for name in files:
                self._read_file(name)

    def fill(self, node_type: NodeType, id_hashes: np.ndarray, out: Tensor) -> None:
        """Overwrites the rows of `out` whose distinct `id_hashes` the model has a vector for."""
        _fill(self._manifest.id_files[node_type], self._read_file, id_hashes, out)

    def of_ids(self, node_type: NodeType, ids: Any) -> Tensor:
        """Returns the vector of each of the user's `ids`: a list, an array or a tensor."""
        ids = pa.array(ids.cpu().numpy() if isinstance(ids, Tensor) else ids)
        id_hashes, places = np.unique(hash_ids(ids), return_inverse=True)
        vectors = torch.zeros(len(id_hashes), self._manifest.encodings[node_type].id_dim)
        self.fill(node_type, id_hashes, vectors)
        return vectors[places]


def read_id_vectors(
    folder: Folder, manifest: ModelManifest, node_type: NodeType, id_hashes: np.ndarray, out: Tensor
) -> int:
    """Does what `SavedIdVectors.fill` does, holding one file at a time. Returns the number of ids that were found."""
    return _fill(manifest.id_files[node_type], functools.partial(_read_file, folder, manifest), id_hashes, out)


def _read_file(folder: Folder, manifest: ModelManifest, name: str) -> dict[str, Tensor]:
    return safetensors.torch.load(manifest.inventory(folder).read(name))


def _fill(files: dict[str, list[int]], read_file: ReadFile, id_hashes: np.ndarray, out: Tensor) -> int:
    order = np.argsort(id_hashes, kind="stable")
    ordered = id_hashes[order]
    found = 0
    for name, (lowest, highest) in files.items():
        start = np.searchsorted(ordered, np.uint64(lowest))
        stop = np.searchsorted(ordered, np.uint64(highest), "right")
        if start == stop:
            continue
        stored = read_file(name)
        rows, stored_rows = _matches(ordered[start:stop], stored["id_hashes"].numpy().view(np.uint64))
        out[order[start + rows]] = stored["vectors"][stored_rows]
        found += len(rows)
    return found


def _matches(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the places, in each of two sorted arrays, of the values that both have. The shorter sets the cost."""
    if len(left) > len(right):
        in_right, in_left = _matches(right, left)
        return in_left, in_right
    places = np.searchsorted(right, left).clip(max=len(right) - 1)
    in_left = np.flatnonzero(right[places] == left)
    return in_left, places[in_left]


def load_id_tables(folder: Folder, manifest: ModelManifest, worker: Worker) -> dict[NodeType, IdTable]:
    """Returns the model's vectors for the nodes that a worker owns, in host memory or on disk. A collective."""
    scratch = Scratch.of(worker, HOST)
    tables = {}
    all_known = 0
    for node_type in manifest.id_files:
        node_set = worker.graph.node_sets[node_type]
        id_hashes = worker.read_column(node_set, ID_HASH).numpy().view(np.uint64)
        vectors = scratch.zeros(len(id_hashes), manifest.encodings[node_type].id_dim)
        known = worker.group.total(read_id_vectors(folder, manifest, node_type, id_hashes, vectors))
        tables[node_type] = IdTable(vectors, worker.books[node_type])
        all_known += known
        _log_new_ids(known, node_set.num_nodes, f"ids of {node_type}" if manifest.typed else "ids")
    has_other_inputs = any(nodes.has_features for nodes in manifest.node_types.values())
    has_other_inputs |= any(relation.has_inputs for relation in manifest.relations.values())
    if tables and not all_known and not has_other_inputs:
        raise InputError(
            f"{folder} knows nodes by their ids alone, and none of those of {worker.graph.folder}. Check that they are "
            "spelt as in training, or train a model on this graph."
        )
    return tables


def _log_new_ids(known: int, total: int, ids: str) -> None:
    new = total - known
    if new > known:
        log.warning(
            f"The model has vectors for only {known:,} of the {total:,} {ids}. Check that they are spelt as in "
            "training, or train again with --init-from."
        )
    elif new:
        log.info(f"{new:,} {ids} are new to the model, and are embedded from their neighbours.")
