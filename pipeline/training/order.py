"""What a job asks its workers to train. It needs no torch, so that a driver starts quickly."""

from dataclasses import dataclass
from typing import Any

from partitioning.graph import Graph
from partitioning.storage import Folder
from pipeline.settings import TrainSettings, WorkerSettings
from pipeline.stores.sizing import fits_one_machine, input_width

SEEDS_PER_GPU = 512  # a step of fewer is mostly launches and the all-reduce, which more GPUs do not shorten


@dataclass(frozen=True)
class TrainOrder:
    graph: Graph
    out: Folder  # gets the weights
    settings: TrainSettings
    run: str  # the fingerprint of all that decides the weights
    checkpoint_seconds: float
    start: tuple[Folder, dict[str, Any]] | None  # a model to go on from, and its manifest
    report: bool
    cuda_graph: bool
    checkpoints: Folder  # outside `out`, since any later run of the same job may use them

    def inputs(self) -> int:
        """About how wide the first layer's input will be."""
        return input_width(self.graph, self.settings.degree_features)

    def useful_gpus(self, machine: WorkerSettings, memory: float) -> int | None:
        """The most GPUs that make this run faster, on machines with `memory` bytes. None if there is no such limit."""
        memory = memory if machine.memory_gb is None else machine.memory_gb * 1e9
        fits = fits_one_machine(self.graph, self.settings.dim, self.inputs(), memory)
        shares_the_graph = machine.store == "partitioned" or (machine.store == "auto" and not fits)
        if self.settings.batch_size_per_worker or shares_the_graph:
            return None
        return max(self.settings.batch_size // SEEDS_PER_GPU, 1)
