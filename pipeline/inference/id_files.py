"""A saved model's learned id vectors: a file for each shard that it was trained on, keyed by the hashes of the ids.

So they can be found again in any later graph, however that is partitioned. An id that no file has gets zeros.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH
from partitioning.formats.id_hashes import HashIndex, hash_ids
from partitioning.formats.inventory import ID_VECTORS
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType
from partitioning.io import Digest, Folder, InputError, log
from pipeline.inference.scratch import Scratch
from pipeline.nn.id_table import IdTable
from pipeline.nn.model import Model
from pipeline.stores import HOST, Worker

IdFiles = dict[NodeType, dict[str, list[int]]]
"""For each type, its files with their lowest and highest id hash."""


def save_id_vectors(folder: Folder, model: Model, worker: Worker) -> tuple[IdFiles, dict[str, Digest]]:
    """Writes the worker's vectors. Returns the files of all workers, and their digests. A collective."""
    own = []
    with folder.recording() as digests:
        for node_type, table in model.id_tables.items():
            hashes = worker.read_column(worker.graph.node_sets[node_type], ID_HASH)
            for shard, rows in worker.shard_rows(node_type):
                if (learnt := (vectors := table.vectors[rows].cpu()).any(1)).any():
                    name, kept = f"{ID_VECTORS}/{node_type}/shard-{shard:05}.safetensors", hashes[rows][learnt]
                    folder.write(name, safetensors.torch.save({"id_hashes": kept, "vectors": vectors[learnt]}))
                    own.append((node_type, name, [int(end(kept.numpy().view(np.uint64))) for end in (np.min, np.max)]))
    files: IdFiles = {node_type: {} for node_type in model.id_tables}
    for of_worker, its_digests in worker.group.all_gather_object((own, dict(digests))):
        digests |= its_digests
        for node_type, name, ends in of_worker:
            files[node_type][name] = ends
    return files, digests


def read_id_vectors(
    folder: Folder,
    manifest: ModelManifest,
    node_type: NodeType,
    hashes: np.ndarray,
    out: Tensor,
    files: dict[str, dict[str, Tensor]] | None = None,
) -> int:
    """Overwrites the rows of `out` whose distinct id `hashes` the model has a vector for. Returns their number.

    `files` keeps those that have been read, for a caller that asks again and again.
    """
    ordered, known = np.sort(hashes), 0
    index, inventory = HashIndex(hashes), manifest.inventory(folder)
    for name, ends in manifest.id_files[node_type].items():
        low, high = np.array(ends, np.uint64)
        if np.searchsorted(ordered, low) < np.searchsorted(ordered, high, "right"):
            stored = (files or {}).get(name) or safetensors.torch.load(inventory.read(name))
            if files is not None:
                files[name] = stored
            found = index.find(stored["id_hashes"].numpy().view(np.uint64))
            out[found[found >= 0]] = stored["vectors"][torch.from_numpy(found >= 0)]
            known += int((found >= 0).sum())
    return known


def load_id_tables(folder: Folder, manifest: ModelManifest, worker: Worker) -> dict[NodeType, IdTable]:
    """Returns the model's vectors for the nodes that a worker owns, in host memory or on disk. A collective."""
    tables, scratch = {}, Scratch.of(worker, HOST)
    all_known = 0
    for node_type in manifest.id_files:
        node_set = worker.graph.node_sets[node_type]
        hashes = worker.read_column(node_set, ID_HASH).numpy().view(np.uint64)
        vectors = scratch.zeros(len(hashes), manifest.encodings[node_type].id_dim)
        known = worker.group.total(read_id_vectors(folder, manifest, node_type, hashes, vectors))
        tables[node_type], new = IdTable(vectors, worker.books[node_type]), node_set.num_nodes - known
        all_known += known
        of_type = f" of {node_type}" * manifest.typed
        if new > known:
            log.warning(
                f"The model has vectors for only {known:,} of the {node_set.num_nodes:,} ids{of_type}. Check that "
                "they are spelt as in training, or train again with --init-from."
            )
        elif new:
            log.info(f"{new:,} ids{of_type} are new to the model, and are embedded from their neighbours.")
    has_other_inputs = any(nodes.has_features for nodes in manifest.node_types.values())
    has_other_inputs |= any(relation.has_inputs for relation in manifest.relations.values())
    if tables and not all_known and not has_other_inputs:
        raise InputError(
            f"{folder} knows nodes by their ids alone, and none of those of {worker.graph.folder}. Check that they are "
            "spelt as in training, or train a model on this graph."
        )
    return tables


def vectors_of_ids(folder: Folder, manifest: ModelManifest, node_type: NodeType, ids: Any) -> Tensor:
    """Returns the model's vector for each of the user's `ids`: a list, an array or a tensor."""
    ids = pa.array(ids.cpu().numpy() if isinstance(ids, Tensor) else ids)
    hashes, places = np.unique(hash_ids(ids), return_inverse=True)
    read_id_vectors(
        folder, manifest, node_type, hashes, vectors := torch.zeros(len(hashes), manifest.encodings[node_type].id_dim)
    )
    return vectors[places]
