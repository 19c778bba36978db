"""Compares tonight's embeddings with earlier nights': alignment, drift and the change feed.

Two nights are joined by id a shard at a time. Shards are ranges of id hashes, so a task needs only the few files whose
ranges meet its own. The distance of two vectors is half their squared difference, which for unit vectors is one minus
their cosine.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.embeddings import Embeddings, as_lists, as_rows, part_file, write_part, write_rotation
from partitioning.formats.findings import Alignment, Measurements
from partitioning.formats.graph import ID_HASH, NodeSet, pack_rows, unpack_rows
from partitioning.formats.id_hashes import HashIndex, hash_ids, shard_of
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.nights import CHANGES, STATE, Night
from partitioning.formats.types import NodeType
from partitioning.io import Folder
from partitioning.io.tasks import StageRunner
from partitioning.tables.ids import as_json

CHANGE_KINDS = ("new", "moved", "gone")
DRIFT_BINS = np.logspace(-6, np.log10(2), 39)  # smaller distances count in the first
_SCORE_BINS = np.linspace(-12, 12, 49)
_FARTHEST = 10
_MOST_TASKS = 64  # each returns a square matrix


@dataclass(frozen=True)
class Vectors:
    """Some nodes' ids and vectors, sorted by id hash."""

    id_hashes: np.ndarray
    ids: pa.Array
    rows: np.ndarray

    def rows_of(self, other: "Vectors") -> np.ndarray:
        """Returns the row of each of `other`'s nodes among these, or -1."""
        return HashIndex(self.id_hashes).find(other.id_hashes)


def read_vectors(night: Embeddings, shard: int, shards: int) -> Vectors:
    """Returns the embeddings of the night's nodes that would be in `shard` of so many `shards`."""
    return _read(night, shard, shards, "", as_rows)


def read_state(night: Embeddings, shard: int, shards: int) -> Vectors:
    """Returns the same nodes, each with the vector that it had when the change feed last reported it."""
    return _read(night, shard, shards, f"{STATE}/", unpack_rows)


def _read(
    night: Embeddings, shard: int, shards: int, folder: str, unpack: Callable[[pa.ChunkedArray], np.ndarray]
) -> Vectors:
    # Tonight's embeddings are not a `Night` yet, and have the shards of tonight's graph.
    stored, pieces = night.shards if isinstance(night, Night) else shards, []
    ends = np.array([-(-(at << 32) // shards) for at in (shard, shard + 1)]) - [0, 1]  # the top halves of the id hashes
    first, last = shard_of(ends.astype(np.uint64) << np.uint64(32), stored)
    for name in sorted({part_file(number, night.node_type) for number in range(first, last + 1)} & set(night.files)):
        table = night.read(folder + name, ["id", "embedding"])
        ids, rows = table["id"].combine_chunks(), unpack(table["embedding"])
        id_hashes = hash_ids(ids)
        inside = shard_of(id_hashes, shards) == shard
        pieces.append((id_hashes, ids, rows) if inside.all() else (id_hashes[inside], ids.filter(inside), rows[inside]))
    if len(pieces) == 1:
        return Vectors(*pieces[0])
    if not pieces:
        return Vectors(np.empty(0, np.uint64), pa.nulls(0), np.empty((0, night.manifest.dim), np.float32))
    all_hashes, all_ids, all_rows = zip(*pieces, strict=True)
    return Vectors(np.concatenate(all_hashes), pa.concat_arrays(all_ids), np.concatenate(all_rows))


@dataclass(frozen=True)
class Comparison:
    """Tonight's nodes of one type and their embeddings, and those of the nights that they are compared with."""

    nodes: NodeSet
    tonight: Embeddings
    previous: Night | None  # what drift is measured from
    follows: Night | None  # whose state the feed goes on from
    threshold: float | None  # None writes no feed
    model: ModelManifest | None = None  # if it has predicted for these nodes
    absent: np.ndarray | None = None  # the nodes that first appear after this night, and so are not in it

    @functools.cached_property
    def id_type(self) -> pa.DataType:
        """The type of the ids in the feed: tonight's, unless the ids that are gone need a wider one."""
        nights = filter(None, [self.tonight, self.follows])
        schemas = [night.read(night.files[0], ["id"]).schema for night in nights]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive")[0].type
        except pa.ArrowTypeError:
            return pa.string()


def compare(comparison: Comparison, stages: StageRunner) -> Measurements:
    """Measures tonight's embeddings and writes the feed, with one task for each shard."""
    shards = stages.run(
        _stage("compare", comparison.tonight),
        _compare_shard,
        [(comparison, shard) for shard in comparison.nodes.shards],
    )

    def total(name: str) -> Any:
        return np.sum([shard[name] for shard in shards if name in shard], axis=0)

    finite, common = max(comparison.tonight.num_nodes - int(total("not_finite")), 1), int(total("common"))
    farthest = sorted((node for shard in shards for node in shard.get("farthest", [])), key=lambda node: -node[1])
    return Measurements(
        not_once=int(total("not_once")),
        not_finite=int(total("not_finite")),
        spread=max(float(total("squares") / finite - np.square(total("sum") / finite).sum()), 0.0),
        drift=float(total("drift") / common) if common else None,
        histogram=total("histogram").tolist() if common else None,
        farthest=farthest[:_FARTHEST],
        changes=None if comparison.threshold is None else {kind: int(total(kind)) for kind in CHANGE_KINDS},
        predictions=total("predictions").tolist() if comparison.model else None,
        flagged=int(total("flagged")) if comparison.model and comparison.model.positive_class is not None else None,
    )


def _stage(name: str, embeddings: Embeddings) -> str:
    return f"{name} {embeddings.node_type}" if embeddings.node_type else name


def merged(of_types: list[Measurements]) -> Measurements:
    """Sums up the measurements of all node types. Of the spread and the drift, it takes the worst."""
    histograms, changes = (
        [each.histogram for each in of_types if each.histogram],
        [each.changes for each in of_types if each.changes],
    )
    return Measurements(
        not_once=sum(each.not_once for each in of_types),
        not_finite=sum(each.not_finite for each in of_types),
        spread=min(each.spread for each in of_types),
        drift=max((each.drift for each in of_types if each.drift is not None), default=None),
        histogram=np.sum(histograms, axis=0).tolist() if histograms else None,
        farthest=sorted((node for each in of_types for node in each.farthest), key=lambda node: -node[1])[:_FARTHEST],
        changes={kind: sum(each[kind] for each in changes) for kind in CHANGE_KINDS} if changes else None,
        flagged=next((each.flagged for each in of_types if each.flagged is not None), None),
        predictions=next((each.predictions for each in of_types if each.predictions), None),
    )


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gaps = a - b
    distances: np.ndarray = np.nan_to_num(np.einsum("ij,ij->i", gaps, gaps) / 2, nan=2).clip(max=2)
    return distances


def _compare_shard(_name: str, comparison: Comparison, shard: int) -> dict[str, Any]:
    shards = len(comparison.nodes.shards)
    tonight = read_vectors(comparison.tonight, shard, shards)
    expected = comparison.nodes.read(shard, [ID_HASH])[0].to_numpy()
    if comparison.absent is not None:
        expected = expected[~np.isin(comparison.nodes.span(shard), comparison.absent)]
    squares = np.einsum("ij,ij->i", tonight.rows, tonight.rows)
    finite = np.isfinite(squares)
    result = {
        "not_once": 0 if np.array_equal(expected, tonight.id_hashes) else _not_once(expected, tonight.id_hashes),
        "not_finite": int((~finite).sum()),
        "squares": float(squares.sum(dtype=np.float64, where=finite)),
        "sum": (tonight.rows if finite.all() else tonight.rows[finite]).sum(0, np.float64).tolist(),
    }
    if comparison.model and len(expected):
        result |= _count_predictions(comparison.tonight, shard, comparison.model)
    if comparison.previous:
        result |= _drift(tonight, read_vectors(comparison.previous, shard, shards))
    if comparison.threshold is not None:
        result |= _write_feed(comparison, tonight, shard)
    return result


def _count_predictions(tonight: Embeddings, shard: int, model: ModelManifest) -> dict[str, Any]:
    """Counts one shard's predictions: each class, or else a histogram of the log-odds or of the scaled numbers."""
    binary = model.positive_class is not None
    table = tonight.read(part_file(shard, tonight.node_type), ["prediction", *["score"] * binary])
    predicted = table["prediction"].combine_chunks()
    if scale := model.label_scale:
        values = 3 * np.arcsinh((predicted.to_numpy() - scale.center) / scale.scale)
    elif binary:
        scores = table["score"].to_numpy().astype(np.float64).clip(1e-9, 1 - 1e-9)
        values = np.log(scores / (1 - scores))
    else:
        numbers = pc.index_in(predicted.flatten() if model.multilabel else predicted, pa.array(model.classes))
        return {"predictions": np.bincount(numbers.to_numpy(), minlength=len(model.classes or ())).tolist()}
    counts = np.histogram(np.nan_to_num(values).clip(*_SCORE_BINS[[0, -1]]), _SCORE_BINS)[0].tolist()
    return {"predictions": counts} | (
        {"flagged": pc.equal(predicted, model.positive_class).true_count} if binary else {}
    )


def _not_once(expected: np.ndarray, found: np.ndarray) -> int:
    """Counts the nodes that are missing, repeated or unknown."""
    id_hashes, counts = np.unique(found, return_counts=True)
    return len(np.setxor1d(expected, id_hashes)) + int((counts > 1).sum())


def _drift(tonight: Vectors, last: Vectors) -> dict[str, Any]:
    places = last.rows_of(tonight)
    rows = np.flatnonzero(places >= 0)
    distances = _distances(tonight.rows[rows], last.rows[places[rows]])
    return {
        "common": len(rows),
        "drift": float(distances.sum(dtype=np.float64)),
        "histogram": np.histogram(distances.astype(float).clip(*DRIFT_BINS[[0, -1]]), DRIFT_BINS)[0].tolist(),
        "farthest": [
            [as_json(tonight.ids[rows[at]]), float(distances[at])] for at in np.argsort(distances)[-_FARTHEST:]
        ],
    }


def _write_feed(comparison: Comparison, tonight: Vectors, shard: int) -> dict[str, int]:
    """Writes a shard's new, moved and gone ids, and its state. Returns their counts.

    A node has moved when it is far from the vector that it had when the feed last reported it, so slow drift is caught
    too.
    """
    follows, out, name = comparison.follows, comparison.tonight.folder, part_file(shard, comparison.tonight.node_type)
    known = Vectors(tonight.id_hashes[:0], tonight.ids[:0], tonight.rows[:0])
    known = read_state(follows, shard, len(comparison.nodes.shards)) if follows else known
    places, state = known.rows_of(tonight), tonight.rows.copy()
    moved = places >= 0
    if known.rows.shape[1] == state.shape[1]:
        rows = np.flatnonzero(moved)
        stayed = rows[_distances(state[rows], known.rows[places[rows]]) <= comparison.threshold]
        moved[stayed], state[stayed] = False, known.rows[places[stayed]]
    changed = [tonight.ids.filter(places < 0), tonight.ids.filter(moved), known.ids.filter(tonight.rows_of(known) < 0)]
    ids = pa.concat_arrays([each.cast(comparison.id_type) for each in changed])
    change = pa.array(CHANGE_KINDS).take(np.repeat(range(len(CHANGE_KINDS)), list(map(len, changed))))
    if len(ids) or not shard:  # an empty feed still has a file, for readers to open
        write_part(out / CHANGES, name, pa.table({"id": ids, "change": change}))
    if len(state):
        write_part(out / STATE, name, pa.table({"id": tonight.ids, "embedding": pack_rows(state)}))
    return dict(zip(CHANGE_KINDS, map(len, changed), strict=True))


def align(
    new: Embeddings, node_sets: list[NodeSet], old: Night, out: Folder, stages: StageRunner
) -> dict[NodeType, Alignment]:
    """Writes some types of `new` to `out`, rotated into the space of `old`, and returns how well each matches.

    They get one rotation, that of orthogonal Procrustes, so their dot products with each other stay as they are.
    """
    dim, crosses, commons = new.manifest.dim, {}, {}
    for nodes in node_sets:
        ours, theirs, shards = new.of_type(nodes.type), old.if_it_has(nodes.type), len(nodes.shards)
        tasks = [(stages.scratch, ours, theirs, task, shards) for task in range(min(_MOST_TASKS, shards)) if theirs]
        crosses[nodes.type], commons[nodes.type] = np.zeros((dim, dim)), 0
        for name, count in stages.run(_stage("match spaces", ours), _cross_covariance, tasks):
            crosses[nodes.type] += np.frombuffer(stages.scratch.read(name)).reshape(dim, dim)
            commons[nodes.type] += count
    left, _, right = np.linalg.svd(sum(crosses.values()) + 1e-9 * np.eye(dim))  # unused directions stay as they are
    rotation = (left @ right).astype(np.float32)
    for ours in map(new.of_type, crosses):
        stages.run(_stage("rotate", ours), _rotate, [(ours, name, rotation, out) for name in ours.files])
        write_rotation(out, ours.node_type, rotation)
    return {
        name: Alignment(
            commons[name],
            *(float(each) / max(commons[name], 1) for each in (np.trace(cross), np.sum(rotation * cross))),
        )
        for name, cross in crosses.items()
    }


def mean_alignment(of_types: list[Alignment]) -> Alignment | None:
    """Returns the alignment over all their common nodes."""
    if len(of_types) < 2:
        return next(iter(of_types), None)
    counts, *cosines = np.array([dataclasses.astuple(each) for each in of_types]).T
    return Alignment(int(counts.sum()), *(cosines @ counts / max(counts.sum(), 1)).tolist())


def _cross_covariance(
    name: str, scratch: Folder, new: Embeddings, old: Night, first: int, shards: int
) -> tuple[str, int]:
    """The task that sums the outer products of new and old vectors, over the common nodes of some shards."""
    cross, common = np.zeros((new.manifest.dim,) * 2), 0
    for shard in range(first, shards, _MOST_TASKS):
        ours, theirs = (read_vectors(night, shard, shards) for night in (new, old))
        places = theirs.rows_of(ours)
        cross += np.nan_to_num(ours.rows[places >= 0]).T @ np.nan_to_num(theirs.rows[places[places >= 0]])
        common += int((places >= 0).sum())
    scratch.write(name, cross)
    return name, common


def _rotate(_name: str, source: Embeddings, name: str, rotation: np.ndarray, out: Folder) -> None:
    table = source.read(name)
    write_part(out, name, table.set_column(1, "embedding", as_lists(as_rows(table["embedding"]) @ rotation)))
