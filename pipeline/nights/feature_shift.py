"""Detects input features that have shifted since training, by comparing two profiles of them.

The column encoders say which values are profiled. A categorical column counts as 1 where the model knows its value, and
0 where it does not. A profile has three figures for each column, from a sample of the rows: its mean, the mean log2 of
the size of its values that are not zero, and the fraction of those. The second sees a change of units, but not a change
in how rare a word is.
"""

import itertools
from typing import NamedTuple

import numpy as np
import safetensors.torch
from torch import Tensor

from partitioning.formats.findings import FeatureShift
from partitioning.formats.graph import TEST, VAL, Edges, EdgeSet, NodeSet
from partitioning.formats.layout import (
    WEIGHTS,
    edge_encoder_prefix,
    edge_profile_tensor,
    input_tensor,
    stored_tensor_name,
)
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.encoders.edge_encoder import EdgeEncoder
from pipeline.encoders.table_encoder import TableEncoder
from pipeline.nights.edges import edges_before
from pipeline.stores import as_tensor

_FEWEST_NODES = 1000
_MOST_NODES = 16_384
_MOST_EDGES = 65_536
_MOST_VALUES = 1 << 22
_EDGE_BATCHES = 2
_STANDARD_ERRORS = 4  # of a difference, which are put down to chance
_FEWEST_VALUES = 10
_ASPECTS = ("its mean", "the size of its values", "its share of zero, missing or unknown values")


class Profile(NamedTuple):
    names: list[str]  # of the columns
    figures: np.ndarray  # [3 figures, (count, mean, variance), columns] in float64


def node_profile(
    node_set: NodeSet, encoder: TableEncoder, inductive: bool = False, absent: np.ndarray | None = None
) -> Profile:
    """Profiles a sample of some nodes. If `inductive`, validation and test nodes are left out, as are `absent` ones."""
    affordable = _MOST_VALUES // max(node_set.num_features, 1)
    nodes = node_set.sample(min(_MOST_NODES, max(affordable, _FEWEST_NODES)))
    if absent is not None:
        nodes = np.setdiff1d(nodes, absent)
    names, parts = encoder.profile(Columns.of_nodes(node_set, nodes))
    values = np.column_stack([np.empty((len(nodes), 0), np.float32), *parts])
    if inductive:
        values = values[~np.isin(node_set.take(nodes, "split").to_numpy(), [VAL, TEST])]
    return Profile(names, _figures(values))


def edge_profile(edge_set: EdgeSet, encoders: list[EdgeEncoder], at: float | None = None) -> Profile:
    """Profiles the first edges of a relation, of those before any time `at`.

    There are `encoders` for each direction. A category is known if either knows it.
    """
    batches = itertools.islice(edges_before(edge_set, edge_set.shards, at), _EDGE_BATCHES)
    edges = Edges.joined([edge_set.empty(), *batches])
    most = min(_MOST_EDGES, _MOST_VALUES // max(len(encoders[0].table.schema.numbers), 1))
    sample = edges.where(slice(None, None, len(edges.src) // most + 1))
    columns = Columns.of_edges({name: as_tensor(values) for name, values in sample.edata.items()})
    by_direction = []
    for encoder in encoders:
        names, parts = encoder.table.profile(columns)
        by_direction.append(np.column_stack(parts).astype(np.float64))
    return Profile(names, _figures(np.maximum.reduce(by_direction)))


def feature_shift(
    node_set: NodeSet, absent: np.ndarray | None, model_folder: Folder, model: ModelManifest
) -> FeatureShift:
    """Finds the feature of `node_set` that differs most from those that the model was trained on."""
    encoder = TableEncoder(ColumnSchema.of_nodes(model.node_types[node_set.type]), model.encodings[node_set.type])
    if not encoder.is_profiled:
        return FeatureShift()
    training = _read_tensors(model_folder, model)[input_tensor(node_set.type, "profile")]
    return _largest_shift(training.numpy(), node_profile(node_set, encoder, absent=absent))


def edge_feature_shift(
    edge_set: EdgeSet, at: float | None, model_folder: Folder, model: ModelManifest
) -> FeatureShift | None:
    """Finds the feature of a relation that differs most from those that the model was trained on, if it has any."""
    relation = model.relations[edge_set.relation]
    if not relation.has_features:
        return None
    tensors = _read_tensors(model_folder, model)
    training = tensors.get(edge_profile_tensor(edge_set.relation))
    if training is None:
        return None
    encoders = []
    for edge_type in edge_set.both_directions:
        encoder = EdgeEncoder(ColumnSchema.of_edges(relation), model.edge_encodings[edge_set.relation])
        prefix = edge_encoder_prefix(edge_type)
        encoder.load_state_dict({name: tensors[stored_tensor_name(prefix + name)] for name in encoder.state_dict()})
        encoders.append(encoder)
    return _largest_shift(training.numpy(), edge_profile(edge_set, encoders, at))


def _read_tensors(model_folder: Folder, model: ModelManifest) -> dict[str, Tensor]:
    return safetensors.torch.load(model.inventory(model_folder).read(WEIGHTS))


def _figures(values: np.ndarray) -> np.ndarray:
    is_nonzero = np.abs(values) > 0
    log_sizes = np.log2(np.abs(values), out=np.zeros_like(values), where=is_nonzero)
    return np.array(
        [
            _moments(values, ~np.isnan(values)),
            _moments(log_sizes, is_nonzero),
            _moments(is_nonzero, np.ones_like(is_nonzero)),
        ]
    )


def _moments(values: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    count = mask.sum(0)
    mean = values.sum(0, np.float64, where=mask) / count.clip(min=1)
    variance = np.square(values - mean).sum(0, where=mask) / count.clip(min=1)
    return [count, mean, variance]


def _largest_shift(training: np.ndarray, tonight: Profile) -> FeatureShift:
    """A shift of 1 is a standard deviation, a factor of two, or half of the rows."""
    count, mean, variance = training.swapaxes(0, 1)
    count_now, mean_now, variance_now = tonight.figures.swapaxes(0, 1)
    chance = _STANDARD_ERRORS * np.sqrt(variance / count.clip(min=1) + variance_now / count_now.clip(min=1))
    # A sparse column's deviation is that of its values that are not zero, as in the scaler.
    deviation = np.sqrt(variance[0] / mean[2].clip(min=1e-9))
    is_constant = deviation <= 1e-9 * np.abs(mean[0])
    deviation = np.where(is_constant, np.abs(mean[0]).clip(min=1), deviation)
    units = np.array([deviation, np.ones_like(deviation), np.full_like(deviation, 0.5)])
    shifts = (np.abs(mean_now - mean) - chance).clip(min=0) / units
    shifts[np.minimum(count, count_now) < _FEWEST_VALUES] = 0
    aspect, column = np.unravel_index(shifts.argmax(), shifts.shape)
    return FeatureShift(float(shifts.max()), tonight.names[column], _ASPECTS[aspect])
