"""What a job asks its workers to embed. It needs no torch, so that a driver starts quickly."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from partitioning.embeddings import part_file
from partitioning.graph import Graph
from partitioning.storage import Folder


@dataclass(frozen=True)
class Order:
    graph: Graph
    model_folder: Folder
    model: dict[str, Any]  # its manifest
    out: Folder
    predictions: bool
    rotation: np.ndarray | None = None
    space: str | None = None  # that the rotation leads to
    only: np.ndarray | None = None  # sorted nodes
    finite_only: bool = True

    def describe(self) -> dict[str, Any]:
        """The content of the embeddings' manifest."""
        graph, whole = self.graph, self.only is None
        shards = [shard for shard in graph.shards if graph.manifest["shards"][shard]["nodes"]] if whole else [0]
        return {
            "nodes": graph.nodes if self.only is None else len(self.only),
            "dim": self.model["settings"]["dim"],
            "files": [part_file(shard) for shard in shards],
            "graph": graph.fingerprint,
            "model": self.model["fingerprint"],
            "space": self.space or self.model["fingerprint"],
            "rotated": self.rotation is not None,
            **{
                key: self.model[key] if self.predictions else None
                for key in ("classes", "multilabel", "positive_class")
            },
        }
