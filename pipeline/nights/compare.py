"""Compares tonight's embeddings with earlier nights': measures the drift, and writes the change feed.

The distance of two vectors is half their squared difference, which for unit vectors is one minus their cosine.
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.embeddings import Embeddings, part_file, write_part
from partitioning.formats.findings import Measurements
from partitioning.formats.graph import ID_HASH, NodeSet, pack_rows
from partitioning.formats.layout import CHANGES, STATE
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.nights import Night
from partitioning.io.tasks import StageRunner
from partitioning.tables.ids import as_json
from pipeline.nights.vectors import Vectors, read_state, read_vectors, stage_name

CHANGE_KINDS = ("new", "moved", "gone")
DRIFT_BINS = np.logspace(-6, np.log10(2), 39)  # smaller distances count in the first
_SCORE_BINS = np.linspace(-12, 12, 49)
_FARTHEST = 10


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
        stage_name("compare", comparison.tonight),
        _compare_shard,
        [(comparison, shard) for shard in comparison.nodes.shards],
    )

    def total(name: str) -> Any:
        return np.sum([shard[name] for shard in shards if name in shard], axis=0)

    finite = max(comparison.tonight.num_nodes - int(total("not_finite")), 1)
    common = int(total("common"))
    variance = float(total("squares") / finite - np.square(total("sum") / finite).sum())
    return Measurements(
        not_once=int(total("not_once")),
        not_finite=int(total("not_finite")),
        spread=max(variance, 0.0),
        drift=float(total("drift") / common) if common else None,
        histogram=total("histogram").tolist() if common else None,
        farthest=_farthest(shard.get("farthest", []) for shard in shards),
        changes=None if comparison.threshold is None else {kind: int(total(kind)) for kind in CHANGE_KINDS},
        predictions=total("predictions").tolist() if comparison.model else None,
        flagged=int(total("flagged")) if comparison.model and comparison.model.positive_class is not None else None,
    )


def merged(of_types: list[Measurements]) -> Measurements:
    """Sums up the measurements of all node types. Of the spread and the drift, it takes the worst."""
    histograms = [measured.histogram for measured in of_types if measured.histogram]
    changes = [measured.changes for measured in of_types if measured.changes]
    return Measurements(
        not_once=sum(measured.not_once for measured in of_types),
        not_finite=sum(measured.not_finite for measured in of_types),
        spread=min(measured.spread for measured in of_types),
        drift=max((measured.drift for measured in of_types if measured.drift is not None), default=None),
        histogram=np.sum(histograms, axis=0).tolist() if histograms else None,
        farthest=_farthest(measured.farthest for measured in of_types),
        changes={kind: sum(counts[kind] for counts in changes) for kind in CHANGE_KINDS} if changes else None,
        flagged=next((measured.flagged for measured in of_types if measured.flagged is not None), None),
        predictions=next((measured.predictions for measured in of_types if measured.predictions), None),
        predicted_pairs=next((measured.predicted_pairs for measured in of_types if measured.predictions), None),
    )


def _farthest(lists: Iterable[list[Any]]) -> list[Any]:
    """Merges lists of [id, distance], and keeps the nodes that have moved most."""
    return sorted(itertools.chain.from_iterable(lists), key=lambda node: -node[1])[:_FARTHEST]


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
        result |= _count_predictions(
            comparison.tonight, part_file(shard, comparison.tonight.node_type), comparison.model
        )
    if comparison.previous:
        result |= _drift(tonight, read_vectors(comparison.previous, shard, shards))
    if comparison.threshold is not None:
        result |= _write_feed(comparison, tonight, shard)
    return result


def with_pair_predictions(measured: Measurements, predicted: Embeddings, model: ModelManifest) -> Measurements:
    """Adds the counts of a folder of predictions for pairs."""
    counts = [_count_predictions(predicted, name, model) for name in predicted.files]
    return replace(
        measured,
        predictions=np.sum([of_file["predictions"] for of_file in counts], axis=0).tolist(),
        flagged=None if model.positive_class is None else sum(of_file["flagged"] for of_file in counts),
        predicted_pairs=sum(len(predicted.read(name, ["src"])) for name in predicted.files),
    )


def _count_predictions(tonight: Embeddings, name: str, model: ModelManifest) -> dict[str, Any]:
    """Counts one file's predictions: each class, or else a histogram of the log-odds or of the scaled numbers."""
    is_binary = model.positive_class is not None
    columns = ["prediction", "score"] if is_binary else ["prediction"]
    table = tonight.read(name, columns)
    predicted = table["prediction"].combine_chunks()
    scale = model.label_scale
    if scale:
        scaled = (predicted.to_numpy() - scale.center) / scale.scale
        return {"predictions": _histogram(3 * np.arcsinh(scaled))}
    if is_binary:
        scores = table["score"].to_numpy().astype(np.float64).clip(1e-9, 1 - 1e-9)
        log_odds = np.log(scores / (1 - scores))
        return {"predictions": _histogram(log_odds), "flagged": pc.equal(predicted, model.positive_class).true_count}
    numbers = pc.index_in(predicted.flatten() if model.multilabel else predicted, pa.array(model.classes))
    return {"predictions": np.bincount(numbers.to_numpy(), minlength=len(model.classes or ())).tolist()}


def _histogram(values: np.ndarray, bins: np.ndarray = _SCORE_BINS) -> list[int]:
    """Counts values outside the bins in the nearest one."""
    counts, _ = np.histogram(np.nan_to_num(values).clip(bins[0], bins[-1]), bins)
    return [int(count) for count in counts]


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
        "histogram": _histogram(distances.astype(float), DRIFT_BINS),
        "farthest": [
            [as_json(tonight.ids[rows[at]]), float(distances[at])] for at in np.argsort(distances)[-_FARTHEST:]
        ],
    }


def _write_feed(comparison: Comparison, tonight: Vectors, shard: int) -> dict[str, int]:
    """Writes a shard's new, moved and gone ids, and its state. Returns their counts.

    A node has moved when it is far from the vector that it had when the feed last reported it, so slow drift is caught
    too.
    """
    if comparison.follows:
        known = read_state(comparison.follows, shard, len(comparison.nodes.shards))
    else:
        known = Vectors(tonight.id_hashes[:0], tonight.ids[:0], tonight.rows[:0])
    places = known.rows_of(tonight)
    state = tonight.rows.copy()
    has_moved = places >= 0
    if known.rows.shape[1] == state.shape[1]:
        rows = np.flatnonzero(has_moved)
        stayed = rows[_distances(state[rows], known.rows[places[rows]]) <= comparison.threshold]
        has_moved[stayed] = False
        state[stayed] = known.rows[places[stayed]]

    changed = {
        "new": tonight.ids.filter(places < 0),
        "moved": tonight.ids.filter(has_moved),
        "gone": known.ids.filter(tonight.rows_of(known) < 0),
    }
    counts = {kind: len(changed[kind]) for kind in CHANGE_KINDS}
    ids = pa.concat_arrays([changed[kind].cast(comparison.id_type) for kind in CHANGE_KINDS])
    change = pa.array(CHANGE_KINDS).take(np.repeat(range(len(CHANGE_KINDS)), list(counts.values())))
    out = comparison.tonight.folder
    name = part_file(shard, comparison.tonight.node_type)
    if len(ids) or not shard:  # an empty feed still has a file, for readers to open
        write_part(out / CHANGES, name, pa.table({"id": ids, "change": change}))
    if len(state):
        write_part(out / STATE, name, pa.table({"id": tonight.ids, "embedding": pack_rows(state)}))
    return counts
