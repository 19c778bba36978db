"""Writes the predictions for pairs, each with its two ids and the split that it was in."""

from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.formats.embeddings import as_lists, write_part
from partitioning.formats.graph import SPLITS, TRAIN, UNUSED
from partitioning.formats.id_hashes import mix
from partitioning.io import Digest, InputError
from partitioning.io.tasks import perform
from partitioning.tables.pairs import EdgeRows, PairTargets
from pipeline.config.embed_spec import EmbedSpec
from pipeline.inference.writing import PendingColumns
from pipeline.runtime.process_group import ProcessGroup
from pipeline.tasks.pairs import OwnPairs, split_without_times
from pipeline.tasks.target_split import backtest_split
from pipeline.tasks.trained_keys import trained_nodes


def pair_split(spec: EmbedSpec, targets: PairTargets, pairs: OwnPairs, group: ProcessGroup) -> pa.Array:
    """Returns the column that says which rows the model has learnt from. A collective."""
    model = spec.model
    given = pairs.columns["split"].to_numpy() if targets.has_split else None
    learnt_from_these = isinstance(targets, EdgeRows) and model.made_from.get("targets table") == targets.version
    is_as_trained = learnt_from_these and not model.init_from
    if is_as_trained and not targets.timed:
        split = split_without_times(given, pairs.hashes, group)
    elif is_as_trained and given is not None:
        split = given
    elif model.target_split and targets.timed:
        split = backtest_split(model.target_split, pairs.columns["seconds"].to_numpy(), pairs.hashes)
    else:
        others = split_without_times(given, pairs.hashes, group) if learnt_from_these else UNUSED
        split = np.where(trained_nodes(spec.model_folder, model).has(mix(pairs.hashes)), TRAIN, others)
    return pa.array([*SPLITS, None]).take(split)


def write_pairs(
    spec: EmbedSpec, targets: PairTargets, number: int, pending: PendingColumns, asked: pa.Table
) -> dict[str, Digest]:
    """Writes one file, and returns its digest by name. `asked` has "src", "dst", and any "time" and "split"."""
    embeddings = pending.embeddings().numpy()
    is_finite = np.isfinite(embeddings).all(axis=1)
    if spec.finite_only and not is_finite.all():
        (row,) = asked.slice(int(is_finite.argmin()), 1).to_pylist()
        raise InputError(
            f"The prediction for {row['src']!r} and {row['dst']!r} in {targets.table.url} is not finite. Features near "
            "them are far outside the range that the model was trained on: check their units."
        )
    assert pending.predictions
    columns: dict[str, Any] = {name: asked[name] for name in asked.column_names if name != "split"}
    columns["embedding"] = as_lists(embeddings)
    columns |= pending.head.columns(pending.predictions().numpy())
    if "split" in asked.column_names:
        columns["split"] = asked["split"]
    name = spec.file(targets.node_type, number)
    return perform(spec.out, name, lambda: write_part(spec.out, name, pa.table(columns))).files
