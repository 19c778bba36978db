"""A night's flat table for analysts: each node's score beside the last night's, and the reasons for the highest."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.embeddings import Embeddings, as_rows, part_file, write_part
from partitioning.formats.id_hashes import HashIndex, hash_ids
from partitioning.formats.layout import SCORES
from partitioning.formats.nights import Night
from pipeline.nights.vectors import files_of_shard

MOST_FLAGGED_WITH_REASONS = 10_000
MOST_NUMBERS_WITH_REASONS = 1000
NUM_REASONS = 3
REASON_COLUMNS = [f"{kind}_{number}" for number in range(1, NUM_REASONS + 1) for kind in ("reason", "value")]

ReasonsById = dict[int, list[str | None]]
"""From an id hash to its values in the `REASON_COLUMNS`."""


def worth_explaining(tonight: Embeddings) -> np.ndarray:
    """Returns the id hashes of the flagged nodes, or of those with the largest numbers, the highest score first."""
    manifest = tonight.manifest
    if not manifest.regression and manifest.positive_class is None:
        return np.empty(0, np.uint64)
    limit = MOST_NUMBERS_WITH_REASONS if manifest.regression else MOST_FLAGGED_WITH_REASONS
    hashes = np.empty(0, np.uint64)
    scores = np.empty(0)
    for name in tonight.files:
        table = _read_scores(tonight, name)
        if not manifest.regression:
            table = table.filter(table["flagged"])
        hashes = np.append(hashes, hash_ids(table["id"].combine_chunks()))
        scores = np.append(scores, table["score"].to_numpy())
        best = np.argsort(-scores, kind="stable")[:limit]
        hashes = hashes[best]
        scores = scores[best]
    return hashes


def read_reasons(night: Night) -> ReasonsById:
    """Returns the reasons that a night has published."""
    reasons: ReasonsById = {}
    for name in night.manifest.contents:
        if name.startswith(f"{SCORES}/"):
            table = night.read(name, ["id", *REASON_COLUMNS]).filter(pc.field("reason_1").is_valid())
            rows = (list(row.values()) for row in table.select(REASON_COLUMNS).to_pylist())
            reasons |= zip(hash_ids(table["id"].combine_chunks()).tolist(), rows, strict=True)
    return reasons


def write_score_table(tonight: Embeddings, shards: int, last: Night | None, reasons: ReasonsById) -> None:
    """Writes a file for each of the `shards` of tonight's scored type. `last` has the same type, if there is one."""
    if last and not _mean_the_same(tonight, last):
        last = None
    explained = HashIndex(np.array(list(reasons), np.uint64))
    for shard in range(shards):
        for name in files_of_shard(tonight, shard, shards):
            table = _read_scores(tonight, name)
            hashes = hash_ids(table["id"].combine_chunks())
            earlier = [_read_scores(last, other) for other in files_of_shard(last, shard, shards)] if last else []
            before = pa.concat_tables(earlier or [table.slice(0, 0)])
            before = before.take(_or_null(HashIndex(hash_ids(before["id"].combine_chunks())).find(hashes)))
            columns = {
                "id": table["id"],
                "score": table["score"],
                "last_score": before["score"],
                "change": pc.subtract(table["score"], before["score"]),
                "flagged": table["flagged"],
                "last_flagged": before["flagged"],
                "prediction": table["prediction"],
                "last_prediction": before["prediction"],
            }
            places = _or_null(explained.find(hashes))
            for number, column in enumerate(REASON_COLUMNS):
                columns[column] = pa.array([row[number] for row in reasons.values()], pa.string()).take(places)
            write_part(tonight.folder / SCORES, part_file(shard), pa.table(columns))


def _or_null(places: np.ndarray) -> pa.Array:
    return pa.array(places, mask=places < 0)


def _mean_the_same(tonight: Embeddings, last: Night) -> bool:
    names = ("regression", "classes", "multilabel", "positive_class", "target_type")
    return tonight.manifest.as_json(*names) == last.manifest.as_json(*names)


def _read_scores(night: Embeddings, name: str) -> pa.Table:
    """Returns a file's `id`, `prediction`, `score` and `flagged`, whatever the model predicts."""
    manifest = night.manifest
    if manifest.regression:
        table = night.read(name, ["id", "prediction"])
        scores = table["prediction"]
    elif manifest.positive_class is not None:
        table = night.read(name, ["id", "prediction", "score"])
        scores = table["score"]
    else:
        table = night.read(name, ["id", "prediction", "probabilities"])
        scores = pa.array(as_rows(table["probabilities"]).max(1))
    flagged = pa.nulls(len(table), pa.bool_())
    if manifest.positive_class is not None:
        flagged = pc.equal(table["prediction"], manifest.positive_class)
    columns = {"id": table["id"], "prediction": table["prediction"], "score": scores.cast(pa.float64())}
    return pa.table(columns | {"flagged": flagged})
