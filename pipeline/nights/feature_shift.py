"""Detects input features that have shifted since training, by comparing two profiles of them.

A profile has three figures for each column, from a sample of the nodes: its mean, the mean log2 of the size of its
values that are not zero, and the fraction of those. The second sees a change of units, but not a change in how rare a
word is. A categorical column counts as 1 where the model knows its value, and 0 where it does not.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy

from partitioning.formats.findings import FeatureShift
from partitioning.formats.graph import (
    CATEGORIES,
    FEATURES,
    TEST,
    VAL,
    Edges,
    EdgeSet,
    NodeSet,
    category_column,
    category_entries,
)
from partitioning.formats.inventory import WEIGHTS, edge_profile_tensor, input_tensor
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import RelationSchema
from partitioning.io import Folder
from pipeline.nights.edges import edges_before

_MOST_NODES, _MOST_VALUES = 16_384, 1 << 22
_MOST_EDGES, _BATCHES = 65_536, 2
_STANDARD_ERRORS = 4  # of a difference, which are put down to chance
_FEWEST_VALUES = 10
_ASPECTS = ("its mean", "the size of its values", "its share of zero, missing or unknown values")


def feature_profile(
    node_set: NodeSet, vocabularies: dict[str, list[str]], inductive: bool = False, absent: np.ndarray | None = None
) -> np.ndarray:
    """Returns [3 figures, (count, mean, variance), numeric and then categorical columns] in float64.

    If `inductive`, the validation and test nodes are left out, and so are any `absent` ones.
    """
    nodes = node_set.sample(min(_MOST_NODES, max(_MOST_VALUES // max(node_set.num_features, 1), 1000)))
    if absent is not None:
        nodes = np.setdiff1d(nodes, absent)
    known = np.zeros((len(vocabularies), len(nodes)), bool)
    for flags, (name, words) in zip(known, vocabularies.items(), strict=True):
        rows, values = category_entries(node_set.take(nodes, category_column(name)))
        flags[rows[pc.is_in(values, pa.array(words, pa.string())).to_numpy(False)]] = True
    x = np.column_stack([node_set.take_features(nodes), *known])
    return _profile(x[~np.isin(node_set.take(nodes, "split").to_numpy(), [VAL, TEST])] if inductive else x)


def edge_profile(
    edge_set: EdgeSet, relation: RelationSchema, tensors: Mapping[str, Any], at: float | None = None
) -> np.ndarray:
    """Returns the same for the first edges of a relation, of those before any time `at`.

    `tensors` are the model's, with the words that it knows.
    """
    batches = edges_before(edge_set, edge_set.shards, at)
    most = min(_MOST_EDGES, _MOST_VALUES // max(sum(relation.feature_columns.values()), 1))
    edges = Edges.joined([edge_set.empty(), *itertools.islice(batches, _BATCHES)])
    edata = edges.where(slice(None, None, len(edges.src) // most + 1)).edata
    columns: list[Any] = [edata[FEATURES]] if FEATURES in edata else []
    words = np.hstack([tensors[f"edges.encoders.{':'.join(each)}.words"] for each in edge_set.both_directions])
    ends = np.cumsum([0, *relation.categorical_columns.values()])
    for known, (start, stop) in zip(words, itertools.pairwise(ends), strict=True):
        columns.append(np.isin(edata[CATEGORIES][:, start:stop], known).max(1))
    return _profile(np.column_stack(columns).astype(np.float64))


def edge_feature_shift(
    edge_set: EdgeSet, at: float | None, model_folder: Folder, model: ModelManifest
) -> FeatureShift | None:
    """Finds the feature of a relation that differs most from those that the model was trained on, if it has any."""
    if not (relation := model.relations[edge_set.relation]).has_features:
        return None
    tensors = safetensors.numpy.load(model.inventory(model_folder).read(WEIGHTS))
    if (training := tensors.get(edge_profile_tensor(edge_set.relation))) is None:
        return None
    tonight = edge_profile(edge_set, relation, tensors, at)
    value, column, aspect = _largest_shift(training, tonight)
    names = relation.column_of_each_value
    return FeatureShift(value, [*names, *relation.categorical_columns][column], aspect)


def _profile(x: np.ndarray) -> np.ndarray:
    filled = np.abs(x) > 0
    sizes = np.log2(np.abs(x), out=np.zeros_like(x), where=filled)
    return np.array([_moments(x, ~np.isnan(x)), _moments(sizes, filled), _moments(filled, np.ones_like(filled))])


def _moments(values: np.ndarray, there: np.ndarray) -> list[np.ndarray]:
    count = there.sum(0)
    mean = values.sum(0, np.float64, where=there) / count.clip(min=1)
    return [count, mean, np.square(values - mean).sum(0, where=there) / count.clip(min=1)]


def feature_shift(
    node_set: NodeSet, absent: np.ndarray | None, model_folder: Folder, model: ModelManifest
) -> FeatureShift:
    """Finds the feature of `node_set` that differs most from those that the model was trained on."""
    vocabularies, numeric = model.encodings[node_set.type].vocabularies, node_set.num_features
    if not numeric and not vocabularies:
        return FeatureShift()
    training = safetensors.numpy.load(model.inventory(model_folder).read(WEIGHTS))[
        input_tensor(node_set.type, "profile")
    ]
    value, column, aspect = _largest_shift(training, feature_profile(node_set, vocabularies, absent=absent))
    name = node_set.feature_name(column) if column < numeric else list(vocabularies)[column - numeric]
    return FeatureShift(value, name, aspect)


def _largest_shift(training: np.ndarray, tonight: np.ndarray) -> tuple[float, int, str]:
    """Returns the largest shift, its column and its aspect.

    1 is a standard deviation, a factor of two, or half of the nodes.
    """
    (count, mean, variance), (count_now, mean_now, variance_now) = training.swapaxes(0, 1), tonight.swapaxes(0, 1)
    chance = _STANDARD_ERRORS * np.sqrt(variance / count.clip(min=1) + variance_now / count_now.clip(min=1))
    # A sparse column's deviation is that of its values that are not zero, as in the scaler.
    deviation = np.sqrt(variance[0] / mean[2].clip(min=1e-9))
    deviation = np.where(deviation > 1e-9 * np.abs(mean[0]), deviation, np.abs(mean[0]).clip(min=1))
    units = np.array([deviation, np.ones_like(deviation), np.full_like(deviation, 0.5)])
    shifts = (np.abs(mean_now - mean) - chance).clip(min=0) / units * (np.minimum(count, count_now) >= _FEWEST_VALUES)
    aspect, column = np.unravel_index(shifts.argmax(), shifts.shape)
    return float(shifts.max()), int(column), _ASPECTS[aspect]
