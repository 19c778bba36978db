"""From some embeddings on the device to one Parquet file, under the user's ids and with any predictions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from partitioning.formats.embeddings import as_lists, write_part
from partitioning.formats.graph import ID_HASH, SPLITS, TRAIN, UNUSED, NodeSet
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType
from partitioning.io.errors import InputError
from partitioning.io.storage import Digest
from partitioning.io.tasks import perform
from pipeline.config.embed_spec import EmbedSpec
from pipeline.nn.model import Model
from pipeline.runtime.device import to_host_later
from pipeline.tasks.labels import Classes
from pipeline.tasks.regression import predicted_numbers
from pipeline.tasks.target_split import backtest_split
from pipeline.tasks.trained_keys import split_as_trained, trained_nodes

PendingColumns = dict[str, Callable[[], Tensor]]
"""Columns that are still on the device. Calling one copies it to the host."""


def pending_columns(spec: EmbedSpec, model: Model, node_type: NodeType, z: Tensor) -> PendingColumns:
    """Does the device's part of writing: it rotates the embeddings, and applies the head to the unrotated ones."""
    rotated = z @ torch.tensor(spec.rotations[node_type], device=z.device) if spec.rotations else z
    columns = {"embedding": to_host_later(rotated)}
    if spec.predicts(node_type) and model.head:
        columns["outputs"] = to_host_later(head_outputs(spec.model, model.head, z))
    return columns


def write_file(
    spec: EmbedSpec,
    node_type: NodeType,
    number: int,
    nodes: np.ndarray,
    pending: PendingColumns,
    asked: pa.Table | None = None,
) -> dict[str, Digest]:
    """Does the host's part, on any thread: it writes one file under the user's ids, and returns its digest by name.

    `asked` has the rows of a targets table, if these are their embeddings.
    """
    node_set = spec.graph.node_sets[node_type]
    present = spec.present(node_type, nodes)
    nodes = nodes[present]
    name = spec.file(node_type, number)
    ids = node_set.take(nodes, "id")
    values = {column: rows().numpy()[present] for column, rows in pending.items()}
    if spec.finite_only and not np.isfinite(values["embedding"]).all():
        node = ids[int(np.argmin(np.isfinite(values["embedding"]).all(axis=1)))].as_py()
        raise InputError(
            f"The embedding of {node_type} {node!r} in {spec.graph.folder} is not finite. Features near it are far "
            "outside the range that the model was trained on: check their units."
        )
    columns: dict[str, Any] = {"id": ids} | ({} if asked is None else {"time": asked["time"]})
    columns["embedding"] = as_lists(values["embedding"])
    if spec.predicts(node_type):
        columns |= prediction_columns(spec.model, values["outputs"])
        split = _split(spec, node_set, nodes, asked)
        if split is not None:
            columns["split"] = pa.array([*SPLITS, None]).take(split)
    return perform(spec.out, name, lambda: write_part(spec.out, name, pa.table(columns))).files


def _split(spec: EmbedSpec, node_set: NodeSet, nodes: np.ndarray, asked: pa.Table | None) -> np.ndarray | None:
    """Returns which of some predictions the model has learnt from, if that is known."""
    record = spec.model.target_split
    if asked is not None and record:
        return backtest_split(record, asked["seconds"].to_numpy(), node_set.take(nodes, ID_HASH).to_numpy())
    if asked is not None and spec.model.trained_until is not None:
        return np.where(asked["seconds"].to_numpy() <= spec.model.trained_until, TRAIN, UNUSED)
    if spec.splits and node_set.label_type and not record:
        split = node_set.take(nodes, "split").to_numpy()
        id_hashes = node_set.take(nodes, ID_HASH).to_numpy().view(np.uint64)
        return split_as_trained(split, id_hashes, trained_nodes(spec.model_folder, spec.model))
    return None


def head_outputs(manifest: ModelManifest, head: nn.Module, z: Tensor) -> Tensor:
    """Returns the classes' probabilities, or the scaled number."""
    outputs: Tensor = head(z)
    return outputs if manifest.label_scale else Classes.from_manifest(manifest).probabilities(outputs)


def prediction_columns(manifest: ModelManifest, outputs: np.ndarray) -> dict[str, Any]:
    """Turns what `head_outputs` gave into the columns that users read."""
    if manifest.label_scale:
        return {"prediction": predicted_numbers(outputs, manifest.label_scale)}
    classes = Classes.from_manifest(manifest)
    columns = {"prediction": classes.predicted_labels(outputs), "probabilities": as_lists(outputs)}
    return columns | ({} if classes.positive is None else {"score": outputs[:, classes.positive]})
