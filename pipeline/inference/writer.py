"""A model's vectors as the user's Parquet: under their ids, in the space asked for, and perhaps with predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.embeddings import as_lists, write_part
from partitioning.errors import InputError
from partitioning.graph import Graph
from partitioning.receipts import perform
from partitioning.storage import Digest, Folder
from pipeline.device import to_host_later
from pipeline.model.sage import Sage
from pipeline.training.labels import Classes

Pending = dict[str, Callable[[], Tensor]]


@dataclass(frozen=True)
class Writer:
    graph: Graph
    out: Folder
    classes: Classes | None  # with predictions
    rotation: np.ndarray | None
    finite_only: bool

    def columns(self, network: Sage, z: Tensor) -> Pending:
        """The device's part. The head sees the vectors before they are rotated."""
        turned = z if self.rotation is None else z @ torch.tensor(self.rotation, device=z.device)
        columns = {"embedding": to_host_later(turned)}
        if self.classes and network.head:
            columns["probabilities"] = to_host_later(self.classes.probabilities(network.head(z)))
        return columns

    def write(self, name: str, nodes: np.ndarray, pending: Pending) -> dict[str, Digest]:
        """The host's part, for any thread. Returns the file's name and digest."""
        ids, values = self.graph.take(nodes, "id"), {column: rows().numpy() for column, rows in pending.items()}
        if self.finite_only and not np.isfinite(values["embedding"]).all():
            node = ids[int(np.argmin(np.isfinite(values["embedding"]).all(axis=1)))].as_py()
            raise InputError(
                f"The embedding of node {node!r} in {self.graph.folder} is not finite. Features near it are far "
                "outside the range that the model was trained on: check their units."
            )
        columns: dict[str, Any] = {"id": ids, "embedding": as_lists(values["embedding"])}
        if self.classes:
            columns["prediction"] = self.classes.names_of(values["probabilities"])
            columns["probabilities"] = as_lists(values["probabilities"])
            if self.classes.positive is not None:
                columns["score"] = values["probabilities"][:, self.classes.positive]
        return perform(self.out, name, lambda: write_part(self.out, name, pa.table(columns))).files
