"""From some embeddings on the device to one Parquet file, under the user's ids and with any predictions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.embeddings import as_lists, write_part
from partitioning.formats.graph import ID_HASH, SPLITS, TRAIN, UNUSED, NodeSet
from partitioning.formats.types import NodeType
from partitioning.io.errors import InputError
from partitioning.io.storage import Digest
from partitioning.io.tasks import perform
from pipeline.config.embed_spec import EmbedSpec
from pipeline.heads.head import Head, head_of
from pipeline.nn.model import Model
from pipeline.runtime.device import to_host_later
from pipeline.tasks.target_split import backtest_split
from pipeline.tasks.trained_keys import split_as_trained, trained_nodes


class PendingColumns(NamedTuple):
    """Columns that are still on the device. Calling one copies it to the host."""

    embeddings: Callable[[], Tensor]
    predictions: Callable[[], Tensor] | None
    head: Head  # which makes the user's columns of the predictions


def pending_columns(spec: EmbedSpec, model: Model, node_type: NodeType, z: Tensor) -> PendingColumns:
    """Does the device's part of writing: it rotates the embeddings, and applies the head to the unrotated ones."""
    head = head_of(model)
    rotated = z @ torch.tensor(spec.rotations[node_type], device=z.device) if spec.rotations else z
    embeddings = to_host_later(rotated)
    predictions = to_host_later(head.predict(head(z))) if spec.predicts(node_type) else None
    return PendingColumns(embeddings, predictions, head)


def write_file(
    spec: EmbedSpec,
    node_type: NodeType,
    number: int,
    nodes: np.ndarray,
    pending: PendingColumns,
    asked: pa.Table | None = None,
) -> dict[str, Digest]:
    """Does the host's part, on any thread: it writes one file under the user's ids, and returns its digest by name.

    Args:
        spec: The settings of the `embed` job.
        node_type: The type of the nodes.
        number: The file's number, among the files of that node type.
        nodes: The graph-wide number of each row's node.
        pending: The rows' embeddings and any predictions.
        asked: The rows of a targets table, if these are their embeddings.
    """
    node_set = spec.graph.node_sets[node_type]
    present = spec.present(node_type, nodes)
    nodes = nodes[present]
    ids = node_set.take(nodes, "id")
    embeddings = pending.embeddings().numpy()[present]
    if spec.finite_only and not np.isfinite(embeddings).all():
        node_id = ids[int(np.argmin(np.isfinite(embeddings).all(axis=1)))].as_py()
        raise InputError(
            f"The embedding of {node_type} {node_id!r} in {spec.graph.folder} is not finite. Features near it are far "
            "outside the range that the model was trained on: check their units."
        )
    columns: dict[str, Any] = {"id": ids}
    if asked is not None:
        columns["time"] = asked["time"]
    columns["embedding"] = as_lists(embeddings)
    if pending.predictions:
        columns |= pending.head.columns(pending.predictions().numpy()[present])
        split = _split(spec, node_set, nodes, asked)
        if split is not None:
            columns["split"] = pa.array([*SPLITS, None]).take(split)
    name = spec.file(node_type, number)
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
