"""Reads back what a night wrote, measures it against the last, and writes its change feed and state.

The distance of two vectors is half their squared difference: one minus their cosine, as they are of unit length.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.build.tasks import Stages
from partitioning.embeddings import Embeddings, part_file, write_part
from partitioning.graph import Graph, pack_rows
from partitioning.ids import as_json
from pipeline.nights.keyed import STATE, Vectors, read_state, read_vectors

CHANGES = "_changes"
KINDS = ("new", "moved", "gone")
DRIFT_BINS = np.logspace(-6, np.log10(2), 39)  # smaller distances count in the first
_FARTHEST = 10


@dataclass(frozen=True)
class Comparison:
    graph: Graph
    tonight: Embeddings
    baseline: Embeddings | None  # what drift is measured from
    follows: Embeddings | None  # whose state the feed goes on from
    threshold: float | None  # None writes no feed

    @functools.cached_property
    def id_type(self) -> pa.DataType:
        """That of tonight's ids, unless those that are gone need a wider one."""
        nights = filter(None, [self.tonight, self.follows])
        schemas = [night.read(night.manifest["files"][0], ["id"]).schema for night in nights]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive")[0].type
        except pa.ArrowTypeError:
            return pa.string()


def compare(comparison: Comparison, stages: Stages) -> dict[str, Any]:
    shards = stages.run("compare", _compare_shard, [(comparison, shard) for shard in comparison.graph.shards])

    def total(name: str) -> Any:
        return np.sum([shard[name] for shard in shards if name in shard], axis=0)

    finite, common = max(comparison.graph.nodes - int(total("not_finite")), 1), int(total("common"))
    farthest = sorted((node for shard in shards for node in shard.get("farthest", [])), key=lambda node: -node[1])
    return {
        "not_once": int(total("not_once")),
        "not_finite": int(total("not_finite")),
        "spread": max(float(total("squares") / finite - np.square(total("sum") / finite).sum()), 0.0),
        "drift": float(total("drift") / common) if common else None,
        "histogram": total("histogram").tolist() if common else None,
        "farthest": farthest[:_FARTHEST],
        "changes": None if comparison.threshold is None else {kind: int(total(kind)) for kind in KINDS},
    }


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gaps = a - b
    distances: np.ndarray = np.nan_to_num(np.einsum("ij,ij->i", gaps, gaps) / 2, nan=2).clip(max=2)
    return distances


def _compare_shard(_name: str, comparison: Comparison, shard: int) -> dict[str, Any]:
    shards = len(comparison.graph.shards)
    tonight = read_vectors(comparison.tonight, shard, shards)
    expected = comparison.graph.read_nodes(shard, ["key"])["key"].to_numpy()
    squares = np.einsum("ij,ij->i", tonight.rows, tonight.rows)
    finite = np.isfinite(squares)
    result = {
        "not_once": 0 if np.array_equal(expected, tonight.keys) else _not_once(expected, tonight.keys),
        "not_finite": int((~finite).sum()),
        "squares": float(squares.sum(dtype=np.float64, where=finite)),
        "sum": (tonight.rows if finite.all() else tonight.rows[finite]).sum(0, np.float64).tolist(),
    }
    if comparison.baseline:
        result |= _drift(tonight, read_vectors(comparison.baseline, shard, shards))
    if comparison.threshold is not None:
        result |= _write_feed(comparison, tonight, shard)
    return result


def _not_once(expected: np.ndarray, found: np.ndarray) -> int:
    keys, counts = np.unique(found, return_counts=True)
    return len(np.setxor1d(expected, keys)) + int((counts > 1).sum())


def _drift(tonight: Vectors, last: Vectors) -> dict[str, Any]:
    places = last.places_of(tonight)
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
    follows, out = comparison.follows, comparison.tonight.folder
    known = Vectors(tonight.keys[:0], tonight.ids[:0], tonight.rows[:0])
    known = read_state(follows, shard, len(comparison.graph.shards)) if follows else known
    places, state = known.places_of(tonight), tonight.rows.copy()
    moved = places >= 0
    if known.rows.shape[1] == state.shape[1]:
        rows = np.flatnonzero(moved)
        stayed = rows[_distances(state[rows], known.rows[places[rows]]) <= comparison.threshold]
        moved[stayed], state[stayed] = False, known.rows[places[stayed]]
    changed = [
        tonight.ids.filter(places < 0),
        tonight.ids.filter(moved),
        known.ids.filter(tonight.places_of(known) < 0),
    ]
    ids = pa.concat_arrays([each.cast(comparison.id_type) for each in changed])
    change = pa.array(KINDS).take(np.repeat(range(len(KINDS)), list(map(len, changed))))
    if len(ids) or not shard:  # an empty feed still has a file, for readers to open
        write_part(out / CHANGES, part_file(shard), pa.table({"id": ids, "change": change}))
    if len(state):
        write_part(out / STATE, part_file(shard), pa.table({"id": tonight.ids, "embedding": pack_rows(state)}))
    return dict(zip(KINDS, map(len, changed), strict=True))
