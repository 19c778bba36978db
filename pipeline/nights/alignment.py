"""Rotates a new model's embeddings into the space of an earlier night, so that old and new vectors can be compared."""

import numpy as np

from partitioning.formats.embeddings import Embeddings, as_lists, as_rows, write_part, write_rotation
from partitioning.formats.findings import Alignment
from partitioning.formats.graph import NodeSet
from partitioning.formats.nights import Night
from partitioning.formats.types import NodeType
from partitioning.io import Folder
from partitioning.io.tasks import StageRunner
from pipeline.nights.vectors import read_vectors, stage_name

_MOST_TASKS = 64  # each returns a square matrix


def align(
    new: Embeddings, node_sets: list[NodeSet], old: Night, out: Folder, stages: StageRunner
) -> dict[NodeType, Alignment]:
    """Writes some types of `new` to `out`, rotated into the space of `old`, and returns how well each matches.

    They get one rotation, that of orthogonal Procrustes, so their dot products with each other stay as they are.
    """
    covariances = {}
    common_nodes = {}
    for nodes in node_sets:
        covariances[nodes.type], common_nodes[nodes.type] = _cross_covariance(new, old, nodes, stages)
    keep_unused_directions = 1e-9 * np.eye(new.manifest.dim)
    left, _, right = np.linalg.svd(sum(covariances.values()) + keep_unused_directions)
    rotation = (left @ right).astype(np.float32)

    alignments = {}
    for node_type, covariance in covariances.items():
        ours = new.of_type(node_type)
        stages.run(stage_name("rotate", ours), _rotate, [(ours, name, rotation, out) for name in ours.files])
        write_rotation(out, ours.node_type, rotation)
        count = common_nodes[node_type]
        cosine_before = float(np.trace(covariance)) / max(count, 1)
        cosine_after = float(np.sum(rotation * covariance)) / max(count, 1)
        alignments[node_type] = Alignment(count, cosine_before, cosine_after)
    return alignments


def mean_alignment(of_types: list[Alignment]) -> Alignment | None:
    """Returns the alignment over all their common nodes."""
    if len(of_types) < 2:
        return next(iter(of_types), None)
    count = sum(alignment.common_nodes for alignment in of_types)
    before = sum(alignment.common_nodes * alignment.cosine_before for alignment in of_types)
    after = sum(alignment.common_nodes * alignment.cosine_after for alignment in of_types)
    return Alignment(count, before / max(count, 1), after / max(count, 1))


def _cross_covariance(new: Embeddings, old: Night, nodes: NodeSet, stages: StageRunner) -> tuple[np.ndarray, int]:
    """Returns the sum of the outer products of new and old vectors, and the number of nodes that have both."""
    dim = new.manifest.dim
    ours = new.of_type(nodes.type)
    theirs = old.if_it_has(nodes.type)
    shards = len(nodes.shards)
    tasks = [(stages.scratch, ours, theirs, first, shards) for first in range(min(_MOST_TASKS, shards)) if theirs]
    covariance = np.zeros((dim, dim))
    common = 0
    for name, count in stages.run(stage_name("match spaces", ours), _sum_outer_products, tasks):
        covariance += np.frombuffer(stages.scratch.read(name)).reshape(dim, dim)
        common += count
    return covariance, common


def _sum_outer_products(
    name: str, scratch: Folder, new: Embeddings, old: Night, first: int, shards: int
) -> tuple[str, int]:
    """The task for some shards. Returns the name of the file with its sum, and the number of nodes in that."""
    dim = new.manifest.dim
    total = np.zeros((dim, dim))
    common = 0
    for shard in range(first, shards, _MOST_TASKS):
        ours = read_vectors(new, shard, shards)
        theirs = read_vectors(old, shard, shards)
        places = theirs.rows_of(ours)
        is_common = places >= 0
        total += np.nan_to_num(ours.rows[is_common]).T @ np.nan_to_num(theirs.rows[places[is_common]])
        common += int(is_common.sum())
    scratch.write(name, total)
    return name, common


def _rotate(_name: str, source: Embeddings, name: str, rotation: np.ndarray, out: Folder) -> None:
    table = source.read(name)
    rotated = as_rows(table["embedding"]) @ rotation
    write_part(out, name, table.set_column(1, "embedding", as_lists(rotated)))
