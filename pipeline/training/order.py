"""What a job asks its workers to train. It needs no torch, so that a driver starts quickly."""

from dataclasses import dataclass
from typing import Any

from partitioning.graph import Graph
from partitioning.storage import Folder
from pipeline.settings import TrainSettings


@dataclass(frozen=True)
class TrainOrder:
    graph: Graph
    out: Folder
    settings: TrainSettings
    run: str  # the fingerprint of all that decides the weights
    checkpoint_seconds: float
    start: tuple[Folder, dict[str, Any]] | None  # a model to go on from, and its manifest
    report: bool
