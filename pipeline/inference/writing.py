"""From some embeddings on the device to one Parquet file, under the user's ids and with any predictions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.embeddings import as_lists, write_part
from partitioning.formats.types import NodeType
from partitioning.io.errors import InputError
from partitioning.io.storage import Digest
from partitioning.io.tasks import perform
from pipeline.inference.spec import EmbedSpec
from pipeline.nn.model import Model
from pipeline.runtime.device import to_host_later
from pipeline.tasks.labels import Classes
from pipeline.tasks.regression import predicted_numbers

PendingColumns = dict[str, Callable[[], Tensor]]
"""Columns that are still on the device. Calling one copies it to the host."""


def pending_columns(spec: EmbedSpec, model: Model, node_type: NodeType, z: Tensor) -> PendingColumns:
    """Does the device's part of writing: it rotates the embeddings, and applies the head to the unrotated ones."""
    rotated = z @ torch.tensor(spec.rotations[node_type], device=z.device) if spec.rotations else z
    columns = {"embedding": to_host_later(rotated)}
    if spec.predicts(node_type) and model.head:
        outputs = model.head(z)
        columns["outputs"] = to_host_later(
            outputs if spec.model.label_scale else Classes.from_manifest(spec.model).probabilities(outputs)
        )
    return columns


def write_file(
    spec: EmbedSpec,
    node_type: NodeType,
    number: int,
    nodes: np.ndarray,
    pending: PendingColumns,
    times: pa.ChunkedArray | None = None,
) -> dict[str, Digest]:
    """Does the host's part, on any thread: it writes one file under the user's ids, and returns its digest by name."""
    name, ids = spec.file(node_type, number), spec.graph.node_sets[node_type].take(nodes, "id")
    values = {column: rows().numpy() for column, rows in pending.items()}
    if spec.finite_only and not np.isfinite(values["embedding"]).all():
        node = ids[int(np.argmin(np.isfinite(values["embedding"]).all(axis=1)))].as_py()
        raise InputError(
            f"The embedding of {node_type} {node!r} in {spec.graph.folder} is not finite. Features near it are far "
            "outside the range that the model was trained on: check their units."
        )
    columns: dict[str, Any] = {"id": ids} | ({} if times is None else {"time": times})
    columns["embedding"] = as_lists(values["embedding"])
    if spec.predicts(node_type) and spec.model.label_scale:
        columns["prediction"] = predicted_numbers(values["outputs"], spec.model.label_scale)
    elif spec.predicts(node_type):
        classes = Classes.from_manifest(spec.model)
        columns["prediction"] = classes.predicted_labels(values["outputs"])
        columns["probabilities"] = as_lists(values["outputs"])
        if classes.positive is not None:
            columns["score"] = values["outputs"][:, classes.positive]
    return perform(spec.out, name, lambda: write_part(spec.out, name, pa.table(columns))).files
