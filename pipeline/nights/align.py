"""Orthogonal Procrustes: the rotation that takes a new model's embeddings nearest to last night's."""

from typing import Any

import numpy as np

from partitioning.build.tasks import Stages
from partitioning.embeddings import Embeddings, as_lists, as_rows, write_part, write_rotation
from partitioning.storage import Folder
from pipeline.nights.keyed import read_vectors

_MOST_TASKS = 64  # each returns a square matrix


def align(new: Embeddings, old: Embeddings, out: Folder, stages: Stages) -> dict[str, Any]:
    """Writes `new` to `out`, rotated. Returns the mean cosine of the common nodes, before and after."""
    shards, dim = range(new.manifest["shards"]), new.manifest["dim"]
    lots = [(stages.scratch, new, old, shards[task::_MOST_TASKS]) for task in range(min(_MOST_TASKS, len(shards)))]
    cross, common = np.zeros((dim, dim)), 0
    for name, count in stages.run("match spaces", _cross, lots):
        cross += np.frombuffer(stages.scratch.read(name)).reshape(dim, dim)
        common += count
    left, _, right = np.linalg.svd(cross + 1e-9 * np.eye(dim))  # directions that no node uses stay as they are
    rotation = (left @ right).astype(np.float32)
    stages.run("rotate", _rotate, [(new, name, rotation, out) for name in new.manifest["files"]])
    write_rotation(out, rotation)
    cosines = np.array([np.trace(cross), np.sum(rotation * cross)]) / max(common, 1)
    return {"common_nodes": common, "cosine_before": float(cosines[0]), "cosine_after": float(cosines[1])}


def _cross(name: str, scratch: Folder, new: Embeddings, old: Embeddings, shards: range) -> tuple[str, int]:
    cross, common = np.zeros((new.manifest["dim"],) * 2), 0
    for shard in shards:
        ours, theirs = (read_vectors(night, shard, new.manifest["shards"]) for night in (new, old))
        places = theirs.places_of(ours)
        cross += np.nan_to_num(ours.rows[places >= 0]).T @ np.nan_to_num(theirs.rows[places[places >= 0]])
        common += int((places >= 0).sum())
    scratch.write(name, cross)
    return name, common


def _rotate(_name: str, source: Embeddings, name: str, rotation: np.ndarray, out: Folder) -> None:
    table = source.read(name)
    write_part(out, name, table.set_column(1, "embedding", as_lists(as_rows(table["embedding"]) @ rotation)))
