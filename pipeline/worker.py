"""One worker's place in a job: its group, device, memory, cache and share of the graph."""

import socket
from dataclasses import dataclass

import numpy as np
import torch

from partitioning.graph import Graph
from partitioning.machine import machine_memory
from partitioning.progress import log
from pipeline.device import choose_device
from pipeline.group import Group
from pipeline.settings import WorkerSettings
from pipeline.stores.cache import Cache, as_tensor
from pipeline.stores.owners import Owners
from pipeline.stores.sizing import fits_one_machine, whole_graph_bytes


@dataclass(frozen=True)
class Worker:
    graph: Graph
    settings: WorkerSettings
    group: Group
    device: torch.device
    cache: Cache
    owners: Owners
    shards: range  # its own, which are none if there are more workers than shards
    memory: int  # this worker's share of its machine's, in bytes
    partitioned: bool

    @classmethod
    def join(cls, graph: Graph, settings: WorkerSettings, dim: int, inputs: int | None = None) -> "Worker":
        """A collective. `dim` is the width of the model's layers, and `inputs` that of its input once encoded."""
        group, host = Group(), socket.gethostname()
        memory = machine_memory() if settings.memory_gb is None else int(settings.memory_gb * 1e9)
        share = memory // group.objects(host).count(host)
        runs = [range(*(len(graph.shards) * at // group.size for at in (r, r + 1))) for r in range(group.size)]
        owners, device = Owners([graph.span(shards) for shards in runs], group), choose_device(settings.device)
        partitioned = _partition(graph, settings, dim, inputs or graph.features, min(group.sizes(memory)), group.size)
        return cls(graph, settings, group, device, Cache(settings), owners, runs[group.rank], share, partitioned)

    @property
    def held(self) -> range:
        """The shards that it can read without asking another worker."""
        return self.shards if self.partitioned else self.graph.shards

    def everywhere(self, column: str) -> torch.Tensor:
        """A collective: a numeric column of the nodes' shards, for all nodes."""
        values = self.graph.read_column(self.shards, column).to_numpy()
        return self.group.concat(as_tensor(values.view(np.int64) if values.dtype == np.uint64 else values))


def _partition(graph: Graph, settings: WorkerSettings, dim: int, inputs: int, memory: int, workers: int) -> bool:
    if settings.store != "auto":
        return settings.store == "partitioned"
    if fits_one_machine(graph, dim, inputs, memory):
        return False
    size = whole_graph_bytes(graph, dim, inputs)
    outcome = "so each worker holds only its parts" if workers > 1 else "so it works from disk. More would be faster"
    log.info("The graph and its layers take %.1f GB and a machine has %.1f, %s.", size / 1e9, memory / 1e9, outcome)
    return workers > 1
